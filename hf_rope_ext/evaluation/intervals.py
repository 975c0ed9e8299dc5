"""95% confidence intervals."""

import numpy as np

from hf_rope_ext.utils.extras import require_extra

with require_extra("eval"):
    from scipy import stats

_TAIL_PROBABILITY = 0.025
_BLOCK_COUNT = 8
_NO_INTERVAL = dict.fromkeys(("low", "high"))

Estimate = dict[str, float | None]


def create_estimate(value: float, low: float, high: float) -> Estimate:
    """Return an estimate in report format. Values with zero variance, such as a single one, have no interval."""
    return {"value": float(value)} | ({"low": float(low), "high": float(high)} if low < high else _NO_INTERVAL)


def compute_wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """Wilson interval of a proportion. Unlike the normal approximation, it has nonzero width at 0 and 100%."""
    low, high = stats.binomtest(successes, trials).proportion_ci(1 - 2 * _TAIL_PROBABILITY, "wilson")
    return float(low), float(high)


def compute_unit_means(values: np.ndarray) -> np.ndarray:
    """Return the mean of each window of `values`, or of each block if there is only one window."""
    units = list(values) if len(values) > 1 else np.array_split(values[0], min(_BLOCK_COUNT, values.size))
    return np.array([unit.mean() for unit in units])


def compute_student_interval(values: np.ndarray) -> tuple[float, float]:
    """Student's t interval of the mean of `values`, of shape (windows, positions).

    Adjacent positions are correlated, so the sampling units are windows, or blocks if there is only one window.
    """
    means, mean = compute_unit_means(values), float(values.mean())
    if len(means) < 2:  # a single token
        return mean, mean
    half_width = float(stats.t.ppf(1 - _TAIL_PROBABILITY, len(means) - 1) * stats.sem(means))
    return mean - half_width, mean + half_width


def estimate_bounded_mean(values: np.ndarray, lower_bound: float, upper_bound: float) -> Estimate:
    """Estimate the mean of independent scores in [lower_bound, upper_bound].

    Uses Student's t with one pseudo-observation at each bound, like the Agresti-Coull interval of a proportion, so
    the width is nonzero when all scores are equal.
    """
    low, high = np.clip(
        compute_student_interval(np.append(values, [lower_bound, upper_bound])[:, None]), lower_bound, upper_bound
    )
    return create_estimate(values.mean(), low, high)


def estimate_proportion(outcomes: np.ndarray) -> Estimate:
    """Estimate the success rate of independent binary `outcomes`."""
    return create_estimate(outcomes.mean(), *compute_wilson_interval(int(outcomes.sum()), len(outcomes)))


def estimate_mean(values: np.ndarray) -> Estimate:
    """Estimate the mean of independent `values`."""
    return create_estimate(values.mean(), *compute_student_interval(values[:, None]))
