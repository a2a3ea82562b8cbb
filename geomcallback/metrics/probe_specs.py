"""The metrics that are fields of a `Measurement`."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING

from geomcallback.metrics.spec import MetricSpec, compute_mean

if TYPE_CHECKING:
    from geomcallback.probe.results import Measurement

type _Reader = Callable[["Measurement"], float]


def _read_path(path: str) -> _Reader:
    """Return a reader of the dotted attribute `path`, which gives NaN if the first attribute is None."""
    return lambda result: math.nan if getattr(result, path.partition(".")[0]) is None else attrgetter(path)(result)


def _read_if_all_fitted(name: str) -> _Reader:
    """A mean that omits a document with no fit belongs to another protocol, and would be a false jump."""
    return lambda result: math.nan if any(document.problem for document in result.documents) else getattr(result, name)


def _build_spec(
    group: str, name: str, meaning: str, healthy: str, read: _Reader | None = None, **flags: bool
) -> MetricSpec:
    read = read or _read_path(name)
    return MetricSpec(group=group, name=name, meaning=meaning, healthy=healthy, read=read, **flags)  # type: ignore[arg-type]


_EXPONENTS = {
    "self_similarity": ("Self-similarity exponent of surprisal", "About 0.5 to 0.7 on prose."),
    "hurst": ("Hurst exponent of surprisal", "Above its shuffled baseline; about 0.6 to 0.8 on prose."),
    "joseph": ("Joseph exponent of surprisal", "About 0.5."),
}
_GENERATION = {
    "gap": ("corr_dim_wide of the true continuations minus that of the generated ones.", "Falls toward 0."),
    "looping_share": ("Fraction of generated continuations that loop.", "Falls to 0 and stays there."),
    "bits_per_byte": ("Byte entropy of the generated continuations.", "Near the prompts' own, about 4 for English."),
    "density_ratio": ("Entropy density of the continuations over that of their prompts.", "Under 1."),
    "canned_share": ("Fraction of continuations that are denser than their prompts.", "Near 0."),
}

# fmt: off
PROBE_SPECS = (
    _build_spec(
        "geom", "corr_dim", "Correlation dimension of the next-token log-probabilities, as a mean over documents.",
        "May fall at first, then rises, then falls slowly. A late rise or a sudden fall is a warning.",
        _read_if_all_fitted("corr_dim"), is_primary=True,
    ),
    _build_spec(
        "geom", "corr_dim_stderr", "Standard error of corr_dim over documents.", "Small beside the curve's changes.",
        _read_if_all_fitted("corr_dim_stderr"),
    ),
    _build_spec("geom", "perplexity", "Perplexity on the probe's documents.", "Falls.", is_primary=True),
    _build_spec(
        "geom", "repetition_accuracy", "Top-1 accuracy on the second copy of a random token sequence.",
        "0 until the model learns to copy, then rises and stays near its peak.", is_primary=True, is_per_set=False,
    ),
    _build_spec(
        "geom_companions", "corr_dim_wide", "The same fit as corr_dim, over 100 times as many pairs.",
        "Steadier than corr_dim, and may keep rising while that falls.",
    ),
    _build_spec(
        "geom_companions", "recurrence_radius", "The fit's last radius over the median pair distance.",
        "Rises, to between 0.2 and 0.5 for a trained model.",
    ),
    _build_spec("geom_companions", "degenerate_share", "Fraction of documents whose states loop.", "0 on normal text."),
    _build_spec(
        "geom_companions", "closest_distance", "Distance between each document's closest states, as a mean.",
        "Changes smoothly, and stays above 0.",
        lambda result: compute_mean(pair.distance for pair in result.recurrences), is_per_set=False,
    ),
    _build_spec(
        "geom_spectrum", "hidden_rank", "Effective rank of the output head's inputs.",
        "Falls early, then recovers. A late fall indicates collapsing representations.",
    ),
    _build_spec(
        "geom_spectrum", "head_rank", "Effective rank of the output head's weights.",
        "Changes slowly. A late fall indicates a saturated head.", is_per_set=False,
    ),
    _build_spec("geom_spectrum", "mean_logit", "Mean of the output logits.", "Stays within a few tens of 0."),
    _build_spec("geom_probe", "fit_r2", "Coefficient of determination of the dimension's fit.", "Above 0.95."),
    _build_spec(
        "geom_probe", "stride", "States taken from each window, as a mean over the measured documents.",
        "Starts at 1 and rises, as the model comes to allow shared windows.",
        lambda result: compute_mean(document.stride for document in result.documents if not document.skipped),
        is_per_set=False,
    ),
    _build_spec(
        "geom_probe", "document_count", "Number of documents that have a dimension.",
        "All of them, except early in a run, where the budget covers fewer.",
        lambda result: sum(not math.isnan(document.corr_dim) for document in result.documents), is_per_set=False,
    ),
    _build_spec(
        "geom_probe", "forward_tokens", "Tokens that the probe ran through the model, checks included.",
        "Falls as the stride rises.", is_per_set=False,
    ),
    *(
        _build_spec("geom_fractal", name + suffix, meaning, healthy, _read_path(f"fractal.{attribute}{name}"))
        for name, (title, expected) in _EXPONENTS.items()
        for suffix, attribute, meaning, healthy in (
            ("", "", f"{title}.", expected),
            ("_stderr", "stderr.", f"{title}: its standard error.", "Small beside the distance from the baseline."),
            ("_shuffled", "shuffled.", f"{title} in random order: the estimator's bias.", "Constant."),
        )
    ),
    *(
        _build_spec("geom_generation", name, *description, _read_path(f"generation.{name}"), is_per_set=False)
        for name, description in _GENERATION.items()
    ),
)
