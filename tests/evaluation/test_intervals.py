import numpy as np
import pytest

from hf_rope_ext.evaluation.intervals import compute_student_interval, compute_wilson_interval, estimate_bounded_mean


@pytest.mark.parametrize(("successes", "trials"), [(0, 16), (5, 16), (16, 16), (81, 263)])
def test_wilson_bounds_are_roots_of_score_test(successes, trials):
    proportion, z_squared_per_trial = successes / trials, 1.959963984540054**2 / trials
    roots = np.roots([1 + z_squared_per_trial, -2 * proportion - z_squared_per_trial, proportion**2])
    assert compute_wilson_interval(successes, trials) == pytest.approx(sorted(roots), abs=1e-12)


@pytest.mark.parametrize("window_count", [1, 2, 4, 8])
def test_student_interval_covers_mean_of_correlated_tokens(window_count):
    rng = np.random.default_rng(0)

    def sample_losses():  # a single window's interval is conditional on that window, so it gets no random offset
        window_offset = rng.normal(size=(window_count, 1)) * (window_count > 1)
        return window_offset + rng.normal(size=(window_count, 8)).repeat(8, 1) + rng.normal(size=(window_count, 64))

    assert (
        0.92
        < np.mean([low < 0 < high for low, high in (compute_student_interval(sample_losses()) for _ in range(600))])
        < 0.98
    )


@pytest.mark.parametrize("probabilities", [(0, 0.9, 0.1), (0.02, 0.95, 0.03), (0.2, 0.4, 0.4), (0, 0.03, 0.97)])
@pytest.mark.parametrize("sample_count", [1, 8, 32])
def test_bounded_interval_covers_mean_when_scores_are_equal(probabilities, sample_count):
    samples = np.random.default_rng(0).choice([-1, 0, 1], (200, sample_count), p=probabilities)
    estimates = [estimate_bounded_mean(scores, -1, 1) for scores in samples]
    assert all(
        estimate["low"] <= estimate["value"] <= estimate["high"] and estimate["low"] < estimate["high"]
        for estimate in estimates
    )
    assert (
        np.mean([estimate["low"] <= probabilities[2] - probabilities[0] <= estimate["high"] for estimate in estimates])
        > 0.92
    )
