import importlib
import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl import (
    DistillationConfig,
    DistillationTrainer,
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    SFTConfig,
    SFTTrainer,
)

import hf_rope_ext
from tests import tiny
from tests.measures import error
from tests.training.runs import get_log_history

ZERO_INITIALIZED = {"rope_type": "jordan_stabilized", "length_scale": 16}
TEXTS = Dataset.from_dict({"text": ["a short one", "a somewhat longer document", "tiny", "the last of the four"]})
PAIRS = Dataset.from_dict({"prompt": ["one two ", "red "], "chosen": ["three", "green"], "rejected": ["zebra", "no"]})
TRAINING_OPTIONS = {
    "max_steps": 2,
    "learning_rate": 1e-2,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
}


def compute_zero_reward(completions, **_):
    return [0.0] * len(completions)


def create_sft_trainer(model, directory, peft_config=None, **options):
    args = SFTConfig(directory, **TRAINING_OPTIONS, **options)
    return SFTTrainer(model, args, train_dataset=TEXTS, processing_class=tiny.tokenizer(), peft_config=peft_config)


def create_dpo_trainer(model, directory, peft_config=None):
    args = DPOConfig(directory, **TRAINING_OPTIONS)
    return DPOTrainer(model, args=args, train_dataset=PAIRS, processing_class=tiny.tokenizer(), peft_config=peft_config)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("trainer_factory", [create_sft_trainer, create_dpo_trainer])
def test_hybrid_model_trains_and_reloads(trainer_factory, lora, tmp_path):
    config = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    run = trainer_factory(tiny.load(rope=ZERO_INITIALIZED), tmp_path, config)
    run.train()
    run.save_model()
    if trainer_factory is create_dpo_trainer:  # the policy starts as its reference
        assert get_log_history(run)[0] == pytest.approx(math.log(2), abs=1e-4)
    assert all(eta.any() for _, eta in hf_rope_ext.jordan_values(run.model).values())
    assert error(tiny.logits(AutoModelForCausalLM.from_pretrained(tmp_path)), tiny.logits(run.model.eval())) < 2e-5


def test_dpo_reference_uses_policy_encoding(tmp_path):
    run = create_dpo_trainer(tiny.load(rope=tiny.YARN), tmp_path)
    run.train()
    assert get_log_history(run)[0] == pytest.approx(math.log(2), abs=1e-4)


def test_reference_rejects_unsaved_policy_offsets(tmp_path):
    policy = tiny.tune(tiny.load(rope=tiny.JORDAN))
    with pytest.raises(ValueError, match="Save the policy and load it again"):
        create_dpo_trainer(policy, tmp_path)
    policy.save_pretrained(tmp_path / "policy")
    run = create_dpo_trainer(AutoModelForCausalLM.from_pretrained(tmp_path / "policy"), tmp_path)
    assert torch.equal(tiny.logits(run.ref_model), tiny.logits(policy))


@pytest.mark.parametrize("options", [{"padding_free": True, "max_length": None}, {"packing": True}], ids=str)
def test_packed_batches_match_padded_loss_or_raise(options, tmp_path):
    padded, packed = (create_sft_trainer(tiny.load("llama", tiny.JORDAN), tmp_path, **each) for each in ({}, options))
    for run in padded, packed:
        run.train()
    assert torch.allclose(torch.tensor(get_log_history(packed)), torch.tensor(get_log_history(padded)), rtol=1e-4)
    with pytest.raises(ValueError, match="DeltaNet"):
        create_sft_trainer(tiny.load(rope=tiny.JORDAN), tmp_path, **options).train()


def test_grpo_reference_uses_policy_encoding_and_rejects_vllm(tmp_path):
    def create_grpo_trainer(**options):
        args = GRPOConfig(tmp_path, **TRAINING_OPTIONS, beta=0.1, **options)
        data = {"train_dataset": PAIRS, "processing_class": tiny.tokenizer()}
        return GRPOTrainer(tiny.load(rope=tiny.YARN), compute_zero_reward, args, **data)

    run = create_grpo_trainer()
    assert torch.equal(tiny.logits(run.ref_model), tiny.logits(run.model))
    with pytest.raises(ValueError, match="use_vllm=False"):
        create_grpo_trainer(use_vllm=True)
    with pytest.raises(ValueError, match="use_vllm=False"):
        args = GRPOConfig(tmp_path, **TRAINING_OPTIONS, use_vllm=True, model_init_kwargs={"rope_scaling": tiny.YARN})
        GRPOTrainer(
            tiny.checkpoint("llama"), compute_zero_reward, args, train_dataset=PAIRS, processing_class=tiny.tokenizer()
        )
    with pytest.raises(ValueError, match="use_vllm=False"):
        data = {"train_dataset": PAIRS, "processing_class": tiny.tokenizer()}
        args = DistillationConfig(tmp_path, **TRAINING_OPTIONS, use_vllm=True)
        DistillationTrainer(tiny.load("llama", tiny.YARN), tiny.load("llama"), args=args, **data)


@pytest.mark.parametrize("name", ["SDFT", "SDPO"])
def test_self_distillation_teacher_uses_student_encoding(name, tmp_path):
    module = importlib.import_module(f"trl.experimental.{name.lower()}")
    args = getattr(module, f"{name}Config")(tmp_path, **TRAINING_OPTIONS, teacher_model_kind="base")
    options = {"args": args, "train_dataset": PAIRS, "processing_class": tiny.tokenizer()}
    options |= {"reward_funcs": compute_zero_reward} if name == "SDPO" else {}
    run = getattr(module, f"{name}Trainer")(tiny.load("llama", tiny.JORDAN), **options)
    assert run.teacher_model is not run.model
    assert torch.equal(tiny.logits(run.teacher_model), tiny.logits(run.model))
    assert args.model_init_kwargs is None


def test_reference_adapter_copies_frozen_offsets(tmp_path):
    policy = tiny.tune(
        get_peft_model(tiny.load("llama", ZERO_INITIALIZED | {"drift": None}), LoraConfig(task_type="CAUSAL_LM"))
    )
    run = create_dpo_trainer(hf_rope_ext.apply(policy, {"learn": ["eta"]}), tmp_path)
    run.train()
    assert get_log_history(run)[0] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("rope", [tiny.BARE_YARN, tiny.CHUNKED, ZERO_INITIALIZED], ids=tiny.name_of)
def test_chunked_loss_matches_nll(rope, tmp_path):
    plain, chunked = (
        create_sft_trainer(tiny.load("llama", rope), tmp_path, loss_type=loss_type)
        for loss_type in ("nll", "chunked_nll")
    )
    for run in plain, chunked:
        run.train()
    assert get_log_history(chunked) == pytest.approx(get_log_history(plain), rel=1e-4)


def test_grpo_rejects_different_sampling_and_training_factors(tmp_path):
    def create_grpo_trainer(max_completion_length):
        options = TRAINING_OPTIONS | {"max_steps": 1, "per_device_train_batch_size": 2, "num_generations": 2}
        args = GRPOConfig(tmp_path, **options, max_completion_length=max_completion_length)
        data = {"train_dataset": PAIRS, "processing_class": tiny.tokenizer()}
        return GRPOTrainer(tiny.load("llama", tiny.BARE_YARN), compute_zero_reward, args, **data)

    run = create_grpo_trainer(4)
    assert run.train().global_step == 1
    run.model.generate(tiny.tokens(1, 63), max_new_tokens=2)
    with pytest.raises(ValueError, match="Set a fixed factor"):
        create_grpo_trainer(100).train()
