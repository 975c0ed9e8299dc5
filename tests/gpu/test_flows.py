"""End-to-end GPU workflows on a small hybrid model with Qwen3.8-27B's heads, with HF_ROPE_EXT_KERNELS unset.

HF_ROPE_EXT_DRY_RUN=1 runs them on the CPU at small sizes, to check the tests themselves.
"""

import functools
import os
from unittest import mock

import peft
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from hf_rope_ext.utils.triton_support import KERNELS_VARIABLE
from tests.measures import error

DRY_RUN = os.environ.get("HF_ROPE_EXT_DRY_RUN") == "1"
pytestmark = pytest.mark.skipif(not (DRY_RUN or torch.cuda.is_available()), reason="needs a CUDA device")

DEVICE, TOKENS, HEAD_DIM = ("cpu", 70, 64) if DRY_RUN else ("cuda", 700, 256)
NATIVE_LENGTH, NEW_TOKENS = TOKENS * 3 // 4, 6
HYBRID, DENSE = "qwen3_5_text", "qwen3"
ROPES = {
    "jordan": {"rope_type": "jordan_stabilized", "gamma": 0.002, "eta": 0.02, "length_scale": 64},
    "yarn": {"rope_type": "yarn-1M", "factor": 4},
    "per_request": {"rope_type": "yarn-1M", "factor": 4, "per_request": True},
}
EVERY_ROPE = pytest.mark.parametrize("rope", ROPES)
# Whole-model logits against fp32. On an H100, bf16 gave up to 3.9e-2 and fp16 6.1e-3, and a stale cache 9.5e-2 or more.
BOUNDS = {torch.bfloat16: 6e-2, torch.float16: 1e-2, torch.float32: 1e-4}


@pytest.fixture(autouse=True)
def reset_defaults(monkeypatch):
    monkeypatch.delenv(KERNELS_VARIABLE, raising=False)
    torch.compiler.reset()


@pytest.fixture(scope="module")
def load_model(tmp_path_factory):
    @functools.cache
    def create_checkpoint(family, layers):
        shape = {"vocab_size": 300, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": layers}
        shape |= {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": HEAD_DIM}
        shape |= {
            "max_position_embeddings": NATIVE_LENGTH,
            "initializer_range": 0.08,
            "eos_token_id": None,
            "pad_token_id": 0,
        }
        shape |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2} if family == HYBRID else {}
        torch.manual_seed(0)
        checkpoint_directory = tmp_path_factory.mktemp(family)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape)).save_pretrained(checkpoint_directory)
        return checkpoint_directory

    def load_model(rope, dtype=torch.bfloat16, family=HYBRID, layers=4, **options):
        options = {"rope_scaling": ROPES[rope], "dtype": dtype, "device_map": DEVICE} | options
        return AutoModelForCausalLM.from_pretrained(create_checkpoint(family, layers), **options)

    return load_model


def create_prompts():
    ids = torch.randint(1, 300, (2, TOKENS), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    return ids, (torch.arange(TOKENS) >= torch.tensor([[0], [TOKENS // 20]])).long().to(DEVICE)


@torch.no_grad()
def compute_generation_error(model, reference, **options):
    """The error of a padded batch's logits, against one uncached pass of the portable code over the same tokens."""
    ids, mask = create_prompts()
    options |= {"max_new_tokens": NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=mask, **options)
    mask = torch.cat([mask, mask[:, -NEW_TOKENS:]], 1)
    with mock.patch.dict(os.environ, {KERNELS_VARIABLE: "portable"}):
        expected = reference(output.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0))
    return error(torch.stack(output.logits, 1), expected.logits[:, -NEW_TOKENS - 1 : -1])


@EVERY_ROPE
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {}),
        (torch.bfloat16, {"prefill_chunk_size": TOKENS // 3}),
        (torch.bfloat16, {"cache_implementation": "static"}),
    ],
    ids=str,
)
def test_generate_matches_portable_reference(load_model, rope, dtype, options):
    assert compute_generation_error(load_model(rope, dtype), load_model(rope, torch.float32), **options) < BOUNDS[dtype]


@EVERY_ROPE
def test_generate_with_offloaded_attention_layer_matches_reference(load_model, rope, tmp_path):
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], DEVICE)
    device_map |= {f"model.layers.{index}": DEVICE for index in range(3)} | {
        "model.layers.3": "disk" if DRY_RUN else "cpu"
    }
    model = load_model(rope, device_map=device_map, offload_folder=tmp_path)
    assert compute_generation_error(model, load_model(rope, torch.float32)) < BOUNDS[torch.bfloat16]


def test_generate_with_flex_attention(load_model):
    model = load_model("yarn", torch.float32, DENSE, 1, attn_implementation="flex_attention")
    with torch.compiler.set_stance("force_eager" if DRY_RUN else "default"):  # the CPU's flex kernel fails to compile
        assert compute_generation_error(model, load_model("yarn", torch.float32, DENSE, 1)) < BOUNDS[torch.float32]


@pytest.mark.parametrize("rope", ["jordan", "yarn"])
@pytest.mark.parametrize(("family", "layers"), [(DENSE, 16), (HYBRID, 4)])
def test_offloaded_cache_matches_default_cache_in_repeated_runs(load_model, rope, family, layers, monkeypatch):
    """A transfer that races with the compute stream corrupts only some runs."""
    if DRY_RUN:
        for name in "torch.Stream", "torch.cuda.default_stream", "torch.accelerator.current_stream":
            monkeypatch.setattr(name, mock.MagicMock())
    model, (ids, _) = load_model(rope, torch.float32, family, layers), create_prompts()

    def generate_logits(**options):
        options |= {"max_new_tokens": NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(ids, attention_mask=torch.ones_like(ids), **options).logits)

    expected = generate_logits()
    errors = [error(generate_logits(cache_implementation="offloaded"), expected) for _ in range(1 if DRY_RUN else 5)]
    assert max(errors) < BOUNDS[torch.float32], errors


@EVERY_ROPE
@pytest.mark.parametrize("kernel_backend", ["", "portable"])
def test_static_cache_captures_one_cuda_graph(load_model, rope, kernel_backend, monkeypatch):
    monkeypatch.setenv(KERNELS_VARIABLE, kernel_backend)
    replayed, options = [], {"cache_implementation": "static"}
    if DRY_RUN:  # a compiled graph and its input shapes substitute for a CUDA graph

        def recording_backend(graph, _, **__):
            def replay(*inputs):
                replayed.append((graph, *(getattr(argument, "shape", argument) for argument in inputs)))
                return graph(*inputs)

            return replay

        options["compile_config"] = transformers.CompileConfig(backend=recording_backend, mode=None)
        options["compile_config"]._compile_all_devices = True
    else:
        replay = torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replayed.append(graph), replay(graph))[1])
    model, reference = (load_model(rope, torch.float32, DENSE, 2) for _ in range(2))
    assert compute_generation_error(model, reference, **options) < BOUNDS[torch.float32]
    assert len(set(replayed)) == 1
    assert len(replayed) >= NEW_TOKENS - 3  # prefill, a warm-up and the capture come first


@EVERY_ROPE
@pytest.mark.parametrize(
    ("lora", "dtype", "options"),
    [
        (True, torch.bfloat16, {"bf16": True, "gradient_checkpointing": True}),
        (False, torch.float32, {"bf16": True}),
        (False, torch.float32, {"fp16": not DRY_RUN}),
        # Inductor would take minutes, and only tracing involves the custom ops. Compiling would enable TF32
        # for the rest of the process.
        (False, torch.bfloat16, {"bf16": True, "torch_compile_backend": "aot_eager", "tf32": False}),
    ],
    ids=["lora", "bf16 autocast", "fp16 autocast", "compiled"],
)
def test_train_save_and_reload(load_model, rope, lora, dtype, options, tmp_path):
    model, (ids, _) = (
        load_model(rope, dtype, *([DENSE, 1] if "torch_compile_backend" in options else [])),
        create_prompts(),
    )
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    options = options | {"max_steps": 6, "per_device_train_batch_size": 2, "learning_rate": 2e-3, "logging_steps": 1}
    arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", report_to=[], use_cpu=DRY_RUN, **options)
    examples = [{"input_ids": sequence, "labels": sequence} for sequence in ids.cpu()]
    trainer = transformers.Trainer(model, arguments, train_dataset=examples)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0]

    trainer.save_model(tmp_path)
    loader = peft.AutoPeftModelForCausalLM if lora else AutoModelForCausalLM
    reloaded = loader.from_pretrained(tmp_path, dtype=dtype).to(DEVICE)
    trained = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False, keep_torch_compile=False).eval()
    with torch.no_grad():
        assert torch.equal(reloaded(ids).logits, trained(ids).logits)
