import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

import hf_rope_ext
from tests import tiny
from tests.measures import error
from tests.training.runs import create_trainer, get_log_history

ZERO_INITIALIZED = {"rope_type": "jordan_stabilized", "length_scale": 16}


def stack_offsets(model):
    return torch.stack([parameter.detach() for parameter in hf_rope_ext.jordan_parameters(model)])


@pytest.fixture(scope="module")
def baseline_run(tmp_path_factory):
    run = create_trainer(tiny.load(rope=ZERO_INITIALIZED), tmp_path_factory.mktemp("run"))
    run.train()
    return run


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2},
    ],
    ids=str,
)
def test_checkpointing_and_accumulation_match_baseline(baseline_run, options, tmp_path):
    run = create_trainer(tiny.load(rope=ZERO_INITIALIZED), tmp_path, **options)
    run.train()
    assert get_log_history(run) == pytest.approx(get_log_history(baseline_run), rel=1e-4)
    assert error(stack_offsets(run.model), stack_offsets(baseline_run.model)) < 1e-3


def test_compiled_training_matches_eager(tmp_path):
    torch.compiler.reset()
    eager = create_trainer(tiny.load("qwen3", ZERO_INITIALIZED), tmp_path, gradient_checkpointing=True)
    eager.train()
    run = create_trainer(
        tiny.load("qwen3", ZERO_INITIALIZED), tmp_path, gradient_checkpointing=True, torch_compile_backend="aot_eager"
    )
    run.train()
    assert get_log_history(run) == pytest.approx(get_log_history(eager), rel=1e-4)
    assert error(stack_offsets(run.model), stack_offsets(eager.model)) < 1e-3


def test_gamma_and_eta_stay_fp32_in_bf16_run(baseline_run, tmp_path):
    run = create_trainer(tiny.load(rope=ZERO_INITIALIZED, dtype=torch.bfloat16), tmp_path, bf16=True)
    run.train()
    assert get_log_history(run) == pytest.approx(get_log_history(baseline_run), rel=0.02)
    assert stack_offsets(run.model).dtype == torch.float32
    assert not torch.equal(stack_offsets(run.model), stack_offsets(run.model).bfloat16().float())


@pytest.mark.parametrize("lora", [False, True])
def test_resumed_run_matches_uninterrupted_run(lora, tmp_path):
    def create_run(rope=ZERO_INITIALIZED):
        torch.manual_seed(0)
        model = tiny.load(rope=rope)
        model = get_peft_model(model, LoraConfig(target_modules="all-linear")) if lora else model
        return create_trainer(model, tmp_path, save_strategy="steps", save_steps=2)

    uninterrupted, resumed = create_run(), create_run()
    uninterrupted.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert torch.equal(stack_offsets(resumed.model), stack_offsets(uninterrupted.model))
    assert torch.equal(tiny.logits(resumed.model.eval()), tiny.logits(uninterrupted.model.eval()))
    with pytest.raises(ValueError, match="not the `meaning` buffer"):
        resumed.model.load_state_dict(dict(uninterrupted.model.named_parameters()), strict=False)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert torch.equal(tiny.logits(reloaded), tiny.logits(uninterrupted.model))
    with pytest.raises(ValueError, match='"length_scale": 16'):
        create_run(ZERO_INITIALIZED | {"length_scale": 32}).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))


def test_statistics_reach_log_and_other_callbacks(tmp_path):
    received_logs = []

    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            received_logs.append(dict(logs))

    run = create_trainer(tiny.load(rope=ZERO_INITIALIZED), tmp_path)
    run.add_callback(Reporter())
    run.train()
    largest = max(float(gamma.max()) for gamma, _ in hf_rope_ext.jordan_values(run.model).values())
    assert largest > 0
    assert (
        received_logs[3]["jordan/gamma_max"]
        == get_log_history(run, "jordan/gamma_max")[-1]
        == pytest.approx(16 * largest)
    )


def test_offsets_train_alone_and_decay_to_initial_values(tmp_path):
    model = tiny.load(rope=tiny.JORDAN | {"learn": ["eta"]}).requires_grad_(False)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    for parameter in hf_rope_ext.jordan_parameters(model):
        parameter.requires_grad_()
    create_trainer(model, tmp_path, weight_decay=500.0, gradient_checkpointing=True).train()
    changed = {key for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert changed == {f"model.layers.{index}.self_attn.jordan.eta_offset" for index in (1, 2)}
    assert all((eta - 0.1).abs().max() < 1e-3 for _, eta in hf_rope_ext.jordan_values(model).values())


def test_student_learns_teacher_gamma_and_eta_at_lora_learning_rate():
    """The teacher differs from the student only in γ and η. Every step pushes some γ below 0."""
    rope, ids = {"rope_type": "jordan_stabilized", "length_scale": 32, "drift": None}, tiny.tokens(2, 32)
    target = tiny.logits(tiny.load("llama", rope | {"gamma": [0.02, 0.0, 0.02, 0.02], "eta": 0.02}), ids)
    student = tiny.load("llama", rope).requires_grad_(False)
    initial_error = error(tiny.logits(student, ids), target)
    optimizer = torch.optim.AdamW([p.requires_grad_() for p in hf_rope_ext.jordan_parameters(student)], lr=2e-4)
    for _ in range(300):
        optimizer.zero_grad()
        (student(ids).logits - target).square().mean().backward()
        optimizer.step()
        gamma, eta = map(torch.stack, zip(*hf_rope_ext.jordan_values(student).values(), strict=True))
        assert gamma.min() >= 0
    assert initial_error > 0.1
    assert error(tiny.logits(student, ids), target) < initial_error / 5
    assert float(gamma[..., 0].mean()) == pytest.approx(0.02, rel=0.25)
    assert float(eta.mean()) == pytest.approx(0.02, rel=0.25)


@pytest.mark.parametrize("offset", [0.0, -0.01])
def test_gamma_has_gradient_at_zero_and_negative_offsets(offset):
    model = tiny.load("llama", ZERO_INITIALIZED | {"learn": ["gamma"], "drift": None})
    for parameter in hf_rope_ext.jordan_parameters(model):
        parameter.data.fill_(offset)
    model(tiny.tokens(), labels=tiny.tokens()).loss.backward()
    assert all(parameter.grad.all() for parameter in hf_rope_ext.jordan_parameters(model))
    assert all((gamma == abs(offset) * 2).all() for gamma, _ in hf_rope_ext.jordan_values(model).values())


def test_edited_config_raises_before_training(tmp_path):
    model = tiny.load()
    model.config.rope_scaling = tiny.JORDAN
    with pytest.raises(ValueError, match=r"hf_rope_ext\.apply"):
        create_trainer(model, tmp_path)


@pytest.mark.parametrize(("saved", "active"), [(None, tiny.YARN), (tiny.YARN, None)], ids=tiny.name_of)
def test_adapter_resume_rejects_other_settings(saved, active, tmp_path):
    def create_run(rope):
        model = get_peft_model(tiny.load("llama", rope), LoraConfig())
        return create_trainer(model, tmp_path, save_strategy="steps", save_steps=2)

    create_run(saved).train()
    with pytest.raises(ValueError, match="Resume with the same rope_scaling"):
        create_run(active).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))


def test_default_yarn_matches_upstream_on_short_sequences(tmp_path):
    plugin_run, upstream_run = (create_trainer(tiny.load("llama", rope), tmp_path) for rope in (tiny.BARE_YARN, None))
    for run in plugin_run, upstream_run:
        run.train()
    assert get_log_history(plugin_run) == pytest.approx(get_log_history(upstream_run), rel=1e-5)


def test_data_cast_raises_until_trainer_restores_fp32(tmp_path):
    model = tiny.load("llama", ZERO_INITIALIZED)
    for parameter in hf_rope_ext.jordan_parameters(model):
        parameter.data = parameter.data.bfloat16()
    with pytest.raises(ValueError, match="γ and η must be float32"):
        tiny.logits(model)
    create_trainer(model, tmp_path).train()
    assert stack_offsets(model).dtype == torch.float32
