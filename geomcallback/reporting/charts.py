"""Chooses the report's charts from the logged tags, and describes each from its metric's spec."""

from collections.abc import Collection
from dataclasses import dataclass

from geomcallback.metrics.registry import find_spec, split_tag

DIMENSION_TAG, TRAINING_LOSS_TAG = "geom/corr_dim", "geom_health/training_loss"
TIMELINE_TAGS = ("geom/stage", "geom/alert")
_LEADING_TAGS = (
    DIMENSION_TAG,
    TRAINING_LOSS_TAG,
    "geom_health/held_out_loss",
    "geom_health/grad_norm",
    "geom_health/max_attention_logit",
)
_TITLES = {  # of the metrics whose names are not words
    "corr_dim": "Correlation dimension",
    "corr_dim_wide": "Correlation dimension, wide fit",
    "held_out_loss": "Held-out loss",
    "grad_norm": "Gradient norm",
    "fit_r2": "Quality of the fit",
}
_GROUP_TITLES = {
    "geom": "Other measures",
    "geom_health": "Other health signals",
    "geom_companions": "Companions of the dimension",
    "geom_spectrum": "Representations",
    "geom_fractal": "Fractal exponents",
    "geom_generation": "Generated text",
    "geom_select": "Checkpoint selection",
    "geom_probe": "Cost and quality of the probes",
}


@dataclass(frozen=True, kw_only=True)
class Chart:
    """One metric against the step.

    Attributes:
        tag: The metric's tag.
        title: Its name in words.
        meaning: What it is.
        healthy: How it behaves in a healthy run. Empty if the registry does not have the metric.
        stderr_tag: The tag that is drawn as a band around it.
        baseline_tag: The tag that is drawn as a dotted line beside it.
    """

    tag: str
    title: str
    meaning: str
    healthy: str
    stderr_tag: str | None
    baseline_tag: str | None


def arrange_charts(tags: Collection[str]) -> tuple[list[Chart], dict[str, list[Chart]]]:
    """Return the primary charts, the dimension first, and the other charts by the title of their folded section."""
    companion_tags = {tag + suffix for tag in tags for suffix in ("_stderr", "_shuffled")}
    leading_tags = [tag for tag in _LEADING_TAGS if tag in tags or tag == DIMENSION_TAG]
    other_tags = sorted(set(tags) - companion_tags - set(leading_tags), key=_get_sort_key)
    primary, sections = [_build_chart(tag, tags) for tag in leading_tags], dict[str, list[Chart]]()
    for tag in other_tags:
        (group, set_name, _), spec = split_tag(tag), find_spec(tag)
        if spec and spec.is_primary and not set_name:
            primary.append(_build_chart(tag, tags))
        else:
            title = f"Set \u201c{set_name}\u201d" if set_name else _GROUP_TITLES.get(group, group)
            sections.setdefault(title, []).append(_build_chart(tag, tags))
    return primary, sections


def _get_sort_key(tag: str) -> tuple[str, int, str]:
    group, set_name, _ = split_tag(tag)
    return set_name, [*_GROUP_TITLES, group].index(group), tag


def _build_chart(tag: str, tags: Collection[str]) -> Chart:
    name, spec = split_tag(tag)[2], find_spec(tag)
    stderr_tag, baseline_tag = (tag + suffix if tag + suffix in tags else None for suffix in ("_stderr", "_shuffled"))
    meaning = spec.meaning if spec else "The installed metric registry does not describe this tag."
    if stderr_tag:
        meaning += " Band: one standard error."
    if baseline_tag and (baseline_spec := find_spec(baseline_tag)):
        meaning += f" Dotted: {baseline_spec.meaning}"
    return Chart(
        tag=tag,
        title=_TITLES.get(name, name.replace("_", " ").capitalize()),
        meaning=meaning,
        healthy=spec.healthy if spec else "",
        stderr_tag=stderr_tag,
        baseline_tag=baseline_tag,
    )
