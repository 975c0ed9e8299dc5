"""The kernel probe: can an arm's logits, as functions of relative distance d, fit (d/L)·cos ωd and extrapolate it?"""

from dataclasses import replace
from pathlib import Path

import torch

from experiments.arms import THETA, Arm, ModelShape, build_model, get_paper_arms
from experiments.other_encodings import get_frequency_layout
from experiments.result_store import Record, ResultStore
from hf_rope_ext import ops
from hf_rope_ext.attention.backends.tiled import saturate_distance

FIT_LENGTH, TEST_LENGTH, HEAD_DIM, FREQUENCY_COUNT, RIDGE = 1024, 8192, 64, 16, 1e-4
# The paper's ω is the fourth frequency. Untied blocks shear only at every other one, which the third shows.
TARGET_FREQUENCIES = (3, 2)


def compute_features(arm: Arm, context_length: int) -> torch.Tensor:
    """Returns the logit's basis functions at each distance from the last token, as (context_length, features)."""
    rope = arm.rope or {"rope_type": "jordan", "learn": []}
    model = build_model(replace(arm, rope=rope, form="product"), ModelShape(HEAD_DIM, 1, 1), 1, 0).model
    settings = model.rotary_emb.settings.method
    omega, sheared = get_frequency_layout(arm.form, model.rotary_emb.frequencies[0].inv_freq.double())
    gamma = float(model.layers[0].self_attn.jordan()[0].detach().mean())

    distance = torch.arange(context_length, dtype=torch.float64)[:, None]
    length_scale = settings.length_scale if settings.stabilized else None
    blocks = ops.jordan_block(distance, omega, gamma, 1 / FIT_LENGTH, length_scale=length_scale)
    rotation, shear = blocks[..., :2, 0], blocks[..., :2, 2]
    if arm.form == "absolute":
        tau = saturate_distance(distance, 1 / settings.length_scale)
        shear = rotation * (tau[-1] - tau.flip(0))[..., None] / FIT_LENGTH

    selected = (omega == 0) | (omega > THETA ** (-2 * (FREQUENCY_COUNT - 0.5) / HEAD_DIM))
    columns = [rotation[:, selected].flatten(1), torch.ones_like(distance)]
    if "eta" in settings.learn:
        columns.append(shear[:, ::2][:, selected[::2] & sheared].flatten(1))
    if settings.alibi:
        columns.append(distance / FIT_LENGTH)
    return torch.cat(columns, 1)


def compute_errors(arm: Arm, frequency: int) -> dict[str, float]:
    """Returns the mean squared error of a ridge regression, on the fitted distances and on all distances."""
    distance = torch.arange(TEST_LENGTH, dtype=torch.float64)
    target = distance / FIT_LENGTH * torch.cos(THETA ** (-2 * frequency / HEAD_DIM) * distance)
    fit_features = compute_features(arm, FIT_LENGTH)
    gram = fit_features.T @ fit_features + RIDGE * torch.eye(fit_features.shape[1])
    weights = torch.linalg.solve(gram, fit_features.T @ target[:FIT_LENGTH])
    return {
        "fit": float((fit_features @ weights - target[:FIT_LENGTH]).square().mean()),
        "test": float((compute_features(arm, TEST_LENGTH) @ weights - target).square().mean()),
    }


def run_experiment(output_directory: Path) -> Path:
    arms = get_paper_arms(FIT_LENGTH)
    setup = {
        "fit": FIT_LENGTH,
        "test": TEST_LENGTH,
        "head_dim": HEAD_DIM,
        "frequencies": FREQUENCY_COUNT,
        "ridge": RIDGE,
    }
    store = ResultStore(output_directory, "probe", setup)

    def measure_run(arm: str, frequency: int, **_: object) -> Record:
        return compute_errors(arms[arm], frequency)

    store.run_missing(
        ({"arm": name, "frequency": index, **arms[name].settings} for index in TARGET_FREQUENCIES for name in arms),
        measure_run,
    )
    return store.path
