import cmath
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_rope_ext
from experiments import passkey, probe, synthetic
from experiments.arms import Arm, ModelShape, build_model, get_paper_arms
from experiments.byte_lm import get_final_arms
from hf_rope_ext.methods.jordan.parameters import OFFSET_NAMES, JordanParameters
from tests.measures import error

LENGTH, HEADS, DIM, TOKENS = 8, 2, 16, 14
SHAPE, SLOPE_SCALE = ModelShape(HEADS * DIM, HEADS, layers=1), 3
ARMS = {name: replace(arm, slopes=SLOPE_SCALE) for name, arm in get_final_arms(LENGTH).items()}


def tau(x):
    return x / (1 + x / LENGTH)


def compute_reference_logit(arm, q, k, i, j, head, gamma, eta):
    """Computes an arm's logit from its definition, with rotary pairs as complex numbers."""
    d, total = i - j, 0
    untied = arm in ("RoPE", "RoPE + ALiBi", "defaults", "defaults, γ free", "Jordan + ALiBi")
    omega = [1e4 ** (-2 * (p if untied else p // 2) / DIM) for p in range(DIM // 2)]
    if arm == "direct sum":
        omega = omega[::2] + [0] * (DIM // 4)
    if arm == "ALiBi":
        omega = [0] * (DIM // 2)
    growth = {"stabilized, τ(i) − τ(j)": tau(i) - tau(j), "exact": d, "scaled-exact": d, "direct sum": d}.get(
        arm, tau(d)
    )

    def score_pair(x, y):
        return (q[x] * k[y].conjugate() * cmath.exp(1j * omega[y] * d)).real

    for block in range(DIM // 4):
        u, v = 2 * block, 2 * block + 1
        shear = 0 if arm == "direct sum" and omega[u] else eta[block] * growth
        total += math.exp(-gamma[block] * d) * (score_pair(u, u) + score_pair(v, v) + shear * score_pair(v, u))
    return total / math.sqrt(DIM) - ("ALiBi" in arm) * 2 ** (-4 * (head + 1)) * d * SLOPE_SCALE


@pytest.mark.parametrize("arm", ARMS)
@torch.no_grad()
def test_arm_attention_matches_reference_formula(arm):
    model, captured = build_model(ARMS[arm], SHAPE, 50, seed=0), {}
    layer = model.model.layers[0].self_attn
    layer.q_proj.weight *= 6
    gamma = eta = torch.zeros(HEADS, DIM // 4)
    for module in layer.modules():
        if isinstance(module, JordanParameters):
            for parameter in module.parameters():
                parameter.normal_(std=0.05)
            gamma, eta = module()
    assert bool(eta.any()) == ("RoPE" not in arm and arm != "ALiBi")
    for name in "qkv":
        getattr(layer, f"{name}_proj").register_forward_hook(
            lambda _, __, out, name=name: captured.update({name: out.clone()})
        )
    layer.o_proj.register_forward_pre_hook(lambda _, inputs: captured.update(out=inputs[0]))
    model(torch.randint(50, (1, TOKENS)))

    q, k, v, out = (captured[name].view(TOKENS, HEADS, DIM).transpose(0, 1).double() for name in ("q", "k", "v", "out"))
    q, k = (torch.complex(*x.chunk(2, -1)).tolist() for x in (q, k))
    logits = torch.full((HEADS, TOKENS, TOKENS), -math.inf, dtype=torch.float64)
    for h in range(HEADS):
        for i, j in torch.tril_indices(TOKENS, TOKENS).T.tolist():
            logits[h, i, j] = compute_reference_logit(
                arm, q[h][i], k[h][j], i, j, h, gamma[h].tolist(), eta[h].tolist()
            )
    assert error(out, logits.softmax(-1) @ v) < 2e-5


@pytest.mark.parametrize("arm", ARMS)
def test_arm_gradient_under_autocast_matches_fp32(arm):
    model, ids = build_model(ARMS[arm], SHAPE, 50, seed=0), torch.randint(50, (2, TOKENS))
    for name, parameter in model.named_parameters():
        if name.endswith(OFFSET_NAMES):
            parameter.data.normal_(std=0.05)

    def compute_gradient(autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids).loss
        return torch.autograd.grad(loss, model.model.layers[0].self_attn.q_proj.weight)[0]

    assert error(compute_gradient(True), compute_gradient(False)) < 3e-2


@pytest.mark.parametrize("arm", [*sorted(get_paper_arms(LENGTH).keys() - {"RoPE", "defaults"}), "stabilized, γ free"])
def test_gamma_is_frozen_in_paper_arms(arm):
    model = build_model(ARMS[arm], SHAPE, 50, seed=0)
    (values,) = (module for module in model.modules() if isinstance(module, JordanParameters))
    start, ids = values()[0].detach(), torch.randint(50, (2, TOKENS))
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    assert torch.equal(values()[0], start) == ("γ free" not in arm)


def test_initial_weights_are_equal_across_arms():
    upstream, *others = (build_model(arm, SHAPE, 50, seed=3).state_dict() for arm in ARMS.values())
    assert all(torch.equal(value, other[key]) for key, value in upstream.items() for other in others)


@torch.no_grad()
def test_passkey_dual_chunk_matches_rope_only_within_training_length():
    profile, ids = passkey.PROFILES["cpu"], torch.randint(50, (1, 256), generator=torch.Generator().manual_seed(0))
    model, length = passkey.build_upstream_model(profile, 50).eval(), profile.tuning.length
    upstream = model(ids).logits
    logits = hf_rope_ext.apply(model, passkey.get_arms(profile)["dual_chunk"]["rope"])(ids).logits
    assert error(logits[:, :length], upstream[:, :length]) < 2e-5
    assert error(logits[:, length:], upstream[:, length:]) > 1e-3


def test_passkey_builds_all_requested_training_samples():
    budget = replace(passkey.PROFILES["cpu"].pretraining, steps=1, batch=10_005)  # more than `eval` would generate
    assert len(passkey.build_samples(passkey.build_word_tokenizer(), budget, seed=0)) == 10_005


def test_probe_error_is_lowest_for_exact_jordan():
    errors = {
        name: probe.compute_errors(arm, probe.TARGET_FREQUENCIES[0])
        for name, arm in get_paper_arms(probe.FIT_LENGTH).items()
    }
    for split in "fit", "test":
        assert min(errors, key=lambda name: errors[name][split]) == "exact"
    # RoPE's best fit is ½·cos ωd, which leaves the mean of (x − ½)²/2 over [0, 1] and over [0, 8].
    assert errors["RoPE"] == pytest.approx({"fit": 1 / 24, "test": 211 / 24}, rel=0.01)


def test_undamped_exact_jordan_extrapolates_probe_kernel():
    arm = Arm({"rope_type": "jordan", "tie_frequencies": True, "rope_theta": 100})
    assert probe.compute_errors(arm, probe.TARGET_FREQUENCIES[0])["test"] < 1e-6


@given(st.integers(2, 300), st.integers(0, 1000))
def test_synthetic_label_is_sign_of_kernel_sum(length, seed):
    for *bits, query, answer in synthetic.generate_sequences(4, length, seed).tolist():
        distances = range(len(bits), 0, -1)
        total = sum((2 * bit - 1) * d * math.cos(1e4 ** (-6 / 32) * d) for bit, d in zip(bits, distances, strict=True))
        assert (len(bits) + 1, query, answer) == (length, synthetic.QUERY_TOKEN, total > 0)
