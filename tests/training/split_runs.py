"""The worker script of test_sequence_parallel: `split_runs DIRECTORY`. The tests repeat each run in one process."""

import functools
import runpy
import sys
import weakref
from pathlib import Path
from unittest import mock

import datasets
import torch
from accelerate import ParallelismConfig, PartialState
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import DataCollatorForSeq2Seq, Trainer, TrainerCallback, TrainingArguments
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.utils.logging import set_verbosity_error
from trl import SFTConfig, SFTTrainer

import hf_rope_ext
from tests import tiny
from tests.training.ranks import ROPE, allow_fsdp_on_the_cpu

# These head counts are not divisible by 4 ranks, and the shards do not align with the 2 KV groups.
ODD_HEADS = {"num_attention_heads": 6, "linear_num_value_heads": 6}
MANY_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "linear_num_key_heads": 4}
MANY_HEADS |= {"linear_num_value_heads": 8, "head_dim": 32, "rope_parameters": {"partial_rotary_factor": 0.5}}
MOE_OPTIONS = {"num_experts": 4, "router_aux_loss_coef": 0.5}


def create_samples(*lengths):
    """Return samples that each start with an unlabeled prompt longer than a shard."""
    texts = [tiny.tokens(1, length, seed)[0].tolist() for seed, length in enumerate(lengths)]
    return [{"input_ids": ids, "labels": [-100] * (len(ids) * 3 // 5) + ids[len(ids) * 3 // 5 :]} for ids in texts]


UNEVEN = create_samples(37, 21, 30, 13, 35, 9, 26, 33)
# All tokens have labels, including those at shard boundaries. A shard is within the native length; a sequence is not.
LONG = [sample | {"labels": sample["input_ids"]} for sample in create_samples(75, 67)]
PACKED = [sample | {"position_ids": [*range(11), *range(20), *range(6)]} for sample in create_samples(37, 37)]


def collate_image(_):
    inputs = tiny.image_inputs()  # the image crosses a shard boundary
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["input_ids"] >= tiny.IMAGE, -100)}


def collate_packed(batch):
    return {key: torch.tensor([sample[key] for sample in batch]) for key in batch[0]}


def compute_logit_sums(prediction):
    scored = prediction.label_ids != -100
    return {"sequences": len(scored), "squares": float((prediction.predictions[scored].astype("float64") ** 2).sum())}


def build_trainer(
    output_directory,
    family=tiny.HYBRID,
    rope=ROPE,
    changes=None,
    *,
    data=UNEVEN,
    lora=False,
    sft=False,
    side="right",
    **options,
):
    """Build a trainer. `options` holds keyword arguments of both the trainer and its `TrainingArguments`."""
    torch.manual_seed(0)
    config = tiny.config(family, **changes or {})
    config._attn_implementation = options.pop("attn_implementation", "sdpa")
    model = tiny.auto_class(family).from_config(config).to(options.pop("dtype", torch.float32))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # by default, DeltaNet's state decays before any shard boundary
            parameter.data.uniform_(-5, -2)
    model = hf_rope_ext.apply(model, rope) if rope else model
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = side
    trainer_options = {
        key: options.pop(key) for key in ("data_collator", "eval_dataset", "compute_metrics") if key in options
    }
    if sft:
        data, trainer_options["eval_dataset"] = map(
            datasets.Dataset.from_list, (data, trainer_options.get("eval_dataset", data))
        )
    else:
        trainer_options.setdefault("data_collator", DataCollatorForSeq2Seq(tokenizer))
    defaults = {"max_steps": 1, "optim": "sgd", "learning_rate": 1e-4, "max_grad_norm": 0.0, "logging_steps": 1}
    defaults |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_checkpointing": False}
    defaults |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    defaults |= {"include_num_input_tokens_seen": "non_padding"}
    args = (SFTConfig if sft else TrainingArguments)(str(output_directory), **defaults | options)
    trainer_class = SFTTrainer if sft else Trainer
    return trainer_class(tiny.tune(model), args, train_dataset=data, processing_class=tokenizer, **trainer_options)


def gather_full_tensor(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


def train(output_directory, resume=None, **options):
    """Return the logs and each step's gradients."""
    gradients = []

    class GradientRecorder(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            gradients.append(
                {name: gather_full_tensor(p.grad) for name, p in model.named_parameters() if p.grad is not None}
            )

    run = build_trainer(output_directory, **options)
    run.add_callback(GradientRecorder())
    run.train(resume_from_checkpoint=resume)
    if options.get("save_strategy"):
        run.save_model()
    return {"logs": run.state.log_history, "gradients": gradients}


def measure_peak_bytes(output_directory, length=1536, **options):
    """Return the peak bytes of the tensors allocated in one forward and backward pass."""
    live, peak = weakref.WeakKeyDictionary(), 0

    class AllocationTracker(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            nonlocal peak
            result = function(*args, **kwargs or {})
            for tensor in tree_leaves(result):
                if type(tensor) is torch.Tensor and (storage := tensor.untyped_storage()) not in live:
                    live[storage] = storage.nbytes()
                    peak = max(peak, sum(live.values()))
            return result

    run = build_trainer(
        output_directory, changes=MANY_HEADS, data=create_samples(length), per_device_train_batch_size=1, **options
    )
    step = run.training_step

    def tracked_step(*args):
        with AllocationTracker():
            return step(*args)

    run.training_step = tracked_step
    run.train()
    return peak


ALL_FEATURES = {"max_steps": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
ALL_FEATURES |= {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
# A stateful optimizer, to test resuming. This ε keeps the update proportional to the gradient, exposing errors.
ALL_FEATURES |= {"optim": "adamw_torch", "adam_epsilon": 1.0, "learning_rate": 0.002}
IMAGES = {"data_collator": collate_image, "include_num_input_tokens_seen": "no"}
TWO_RANK_CASES = {
    "trainer": ALL_FEATURES | {"eval_dataset": UNEVEN[:3]},
    "sft": ALL_FEATURES | {"eval_dataset": UNEVEN[:3], "sft": True, "lora": True},
    "metrics": {"eval_dataset": UNEVEN[:3], "eval_strategy": "steps", "compute_metrics": compute_logit_sums},
    "dft": {"sft": True, "loss_type": "dft", "eval_strategy": "steps", "compute_metrics": compute_logit_sums},
    "jordan": {"rope": tiny.JORDAN, "data": LONG, "side": "left"},
    "sectioned": {"rope": tiny.SECTIONED, "data": LONG, "family": "qwen2"},
    "yarn": {"rope": tiny.YARN, "data": LONG, "family": "qwen3"},
    "query_scale": {"rope": tiny.JORDAN, "data": LONG, "family": "ministral3"},
    "per_request": {"rope": tiny.BARE_YARN, "data": LONG},
    "self_extend": {"rope": tiny.GROUPED, "data": LONG},
    "dual_chunk": {"rope": tiny.CHUNKED, "data": LONG},
    "moe": {"family": "qwen3_5_moe_text", "changes": MOE_OPTIONS | {"output_router_logits": True}},
    "moe_sft": {"family": "qwen3_next", "changes": MOE_OPTIONS, "sft": True, "gradient_accumulation_steps": 2},
    "packed": {
        "family": "llama",
        "data": PACKED,
        "data_collator": collate_packed,
        "include_num_input_tokens_seen": "all",
    },
    # This model amplifies vision tower rounding errors 100-fold, and matmul rounding depends on the thread count.
    "image": IMAGES | {"family": "qwen3_5", "dtype": torch.float64},
    "deep_image": IMAGES | {"family": "qwen3_vl"},
}
FOUR_RANK_CASES = {
    "more_ranks_than_heads": {"data": LONG, "side": "left"},
    "odd_heads": {"data": LONG, "changes": ODD_HEADS},
    "odd_heads_next": {"data": LONG, "changes": ODD_HEADS, "family": "qwen3_next", "rope": tiny.CHUNKED},
    "more_ranks_than_tokens": {"data": [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}], "family": "llama"},
}
TWO_BY_TWO_CASES = {
    "sharded": ALL_FEATURES | {"eval_dataset": UNEVEN[:4]},
    "sharded_sft": ALL_FEATURES | {"sft": True, "lora": True, "eval_strategy": "no"},
    "stream": {"data": datasets.Dataset.from_list(UNEVEN).to_iterable_dataset()},
}
BATCH_SIZE_ONE = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}


def predict_logits(output_directory, **options):
    return torch.from_numpy(build_trainer(output_directory, **options).predict(create_samples(*[19] * 5)).predictions)


def train_with_recurrent_delta_rule(output_directory):
    """Train with the recurrent delta rule in place of flash-linear-attention's kernel, which needs a GPU."""
    shapes = []

    def rule(query, key, value, **options):
        shapes.append(tuple(value.shape))
        return modeling_qwen3_5.torch_recurrent_gated_delta_rule(query, key, value, **options)

    with mock.patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", rule):
        return train(output_directory, data=LONG), shapes


def collect_error_messages(output_directory):
    def replace_layer():
        run = build_trainer(output_directory)
        deltanet = run.model.model.layers[0].linear_attn
        deltanet.forward = lambda hidden_states, **_: hidden_states
        run.train()

    def use_different_batches():
        build_trainer(
            output_directory, data=create_samples(20, 20) if PartialState().is_main_process else create_samples(21, 20)
        ).train()

    def change_loss_scaling():
        run = build_trainer(output_directory)
        run.args.average_tokens_across_devices = False  # simulates a Trainer that does not scale its loss
        run.train()

    attempts = {
        "smoothing": lambda: build_trainer(output_directory, label_smoothing_factor=0.1),
        "neftune": lambda: build_trainer(output_directory, neftune_noise_alpha=5.0),
        "dropout": lambda: build_trainer(output_directory, rope=tiny.YARN, changes={"attention_dropout": 0.1}).train(),
        "packed_hybrid": lambda: build_trainer(output_directory, data=PACKED, data_collator=collate_packed).train(),
        "stock": lambda: build_trainer(output_directory, rope=None).train(),
    }
    messages = {}
    for name, attempt in (
        attempts | {f.__name__: f for f in (replace_layer, use_different_batches, change_loss_scaling)}
    ).items():
        try:
            attempt()
        except (ValueError, RuntimeError) as error:
            messages[name] = str(error)
    return messages


def run_on_two_ranks(directory):
    """Run with `cp_size` from the launch config."""
    yield from ((name, train(directory / name, **options)) for name, options in TWO_RANK_CASES.items())
    for name in "trainer", "sft":
        train(directory / f"{name}_resumed", str(directory / name / "checkpoint-1"), **TWO_RANK_CASES[name])
    yield "peak", measure_peak_bytes(directory)
    yield "other_rule", train_with_recurrent_delta_rule(directory)
    yield "errors", collect_error_messages(directory)


def run_on_four_ranks(directory):
    """Run with `cp_size` from the launch config, and from `TrainingArguments`."""
    yield from ((name, train(directory / name, **options)) for name, options in FOUR_RANK_CASES.items())
    yield "peak", measure_peak_bytes(directory)
    two_by_two = functools.partial(ParallelismConfig, dp_shard_size=2, cp_size=2)
    for name, options in TWO_BY_TWO_CASES.items():
        yield name, train(directory / name, **options, **BATCH_SIZE_ONE, parallelism_config=two_by_two())
    yield "predictions", predict_logits(directory, **BATCH_SIZE_ONE, parallelism_config=two_by_two())
    sys.path.insert(0, "examples")
    example = runpy.run_path("examples/long_rows.py")["main"]
    example(
        str(directory / "base"), text=str(directory / "text.txt"), out=str(directory / "example"), steps=2, length=50
    )


if __name__ == "__main__":
    set_verbosity_error()
    allow_fsdp_on_the_cpu()
    directory, state = Path(sys.argv[1]), PartialState(cpu=True)
    name = f"rank{state.process_index}.pt"
    torch.save(dict((run_on_two_ranks if state.num_processes == 2 else run_on_four_ranks)(directory)), directory / name)
    torch.distributed.destroy_process_group()
