"""The tables and the JSON that `measure` prints."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from geomcallback.cli.terminal import print_table

if TYPE_CHECKING:
    from geomcallback.geometry.degeneration import DegenerationProfile
    from geomcallback.geometry.records import Recurrence
    from geomcallback.probe.results import Measurement
    from geomcallback.probe.stress import StressPoint

type _Schema = Mapping[str, "_Schema | None"]  # each key's own schema, or None for a plain value


def _build_schema(plain_keys: str, **nested: _Schema) -> _Schema:
    return dict.fromkeys(plain_keys.split()) | nested


# These keys are public. Each is read from the attribute of the same name.
_SEGMENT = _build_schema("start end corr_dim corr_dim_wide recurrence_radius repeated_share")
_EXCERPT = _build_schema("position before after")
_RECURRENCE = _build_schema("distance", first=_EXCERPT, second=_EXCERPT)
_ENTROPY = _build_schema("bits_per_byte density bytes")
_EXPONENTS = _build_schema("self_similarity hurst joseph hurst_published")
_DOCUMENT = _build_schema(
    "source tokens joined points stride corr_dim corr_dim_wide recurrence_radius fit_r2 perplexity problem "
    "hidden_rank mean_logit looping metrics",
    byte_entropy=_ENTROPY,
    degeneration=_SEGMENT,
    recurrences=_RECURRENCE,
    integral=_build_schema("radii shares fit_from fit_to"),
)
_SAMPLE = _build_schema(
    "prompt text looping",
    generated=_SEGMENT,
    true=_SEGMENT,
    entropy=_build_schema("ratio along canned", prompt=_ENTROPY, response=_ENTROPY),
)
_MEASUREMENT = _build_schema(
    "corr_dim corr_dim_stderr corr_dim_wide recurrence_radius fit_r2 perplexity hidden_rank mean_logit bits_per_byte "
    "degenerate_share context route arithmetic forward_tokens head_rank repetition_accuracy metrics",
    documents=_DOCUMENT,
    generation=_build_schema("gap looping_share canned_share bits_per_byte density_ratio", samples=_SAMPLE),
    fractal={**_EXPONENTS, "stderr": _EXPONENTS, "shuffled": _EXPONENTS},
)
_REQUESTED = {
    "along": _build_schema("degenerate collapsed_at", whole=_SEGMENT, prefixes=_SEGMENT, windows=_SEGMENT),
    "neighbours": _RECURRENCE,
    "stress": _build_schema("prompt_tokens corr_dim continuation", geometry=_SEGMENT),
}
_SUMMARY_NAMES = (
    "corr_dim", "corr_dim_stderr", "perplexity", "corr_dim_wide", "recurrence_radius", "fit_r2",
    "repetition_accuracy", "hidden_rank", "head_rank", "mean_logit", "bits_per_byte", "context",
)  # fmt: skip


@dataclass(frozen=True)
class MeasureOutput:
    """A measurement, and the results that options request. Each of those is None if it was not requested."""

    measurement: "Measurement"
    along: "Sequence[DegenerationProfile] | None"
    neighbours: "Sequence[Sequence[Recurrence]] | None"
    stress: "Sequence[StressPoint] | None"


def build_json(output: MeasureOutput) -> dict[str, object]:
    """Return the value of `--json`, in which a number that is not finite is None."""
    requested = {key: schema for key, schema in _REQUESTED.items() if getattr(output, key) is not None}
    return _serialize_object(output.measurement, _MEASUREMENT) | _serialize_object(output, requested)


def _serialize_object(value: object, schema: _Schema) -> dict[str, object]:
    return {key: _serialize_value(getattr(value, key), item_schema) for key, item_schema in schema.items()}


def _serialize_value(value: object, schema: _Schema | None) -> object:
    if isinstance(value, (list, tuple)):
        return [_serialize_value(item, schema) for item in value]
    if isinstance(value, Mapping):
        return {key: _serialize_value(item, schema) for key, item in value.items()}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if value is None or schema is None else _serialize_object(value, schema)


def print_tables(output: MeasureOutput, show_recurrences: bool, neighbour_position: int | None) -> None:
    """Print `output` as tables."""
    result, documents = output.measurement, output.measurement.documents
    names = ("tokens", "stride", "corr_dim", "corr_dim_wide", "recurrence_radius", "perplexity")
    geometry_columns = ("corr_dim\nwide", "recurrence\nradius")
    directory = os.path.dirname(os.path.commonprefix([item.source for item in documents]))  # noqa: RUF071
    rows = [
        [
            item.source[len(directory) :].lstrip(os.sep),
            *(getattr(item, name) for name in names),
            item.looping,
        ]
        for item in documents
    ]
    print_table("Documents", ("source", *names[:3], *geometry_columns, "perplexity", "loops"), rows)
    summary = {name: getattr(result, name) for name in _SUMMARY_NAMES} | dict(result.metrics)
    print_table("All documents", ("metric", "value"), summary.items())
    if fractal := result.fractal:
        parts = (fractal, fractal.stderr, fractal.shuffled)
        rows = [[name, *(getattr(part, name) for part in parts)] for name in ("self_similarity", "hurst", "joseph")]
        print_table("Fractal exponents of surprisal", ("exponent", "value", "stderr", "shuffled"), rows)
    for index, document in enumerate(documents):
        if show_recurrences:
            _print_pairs(f"Closest pairs in document {index + 1}", document.recurrences)
        if output.neighbours:
            _print_pairs(f"Neighbours of {neighbour_position} in document {index + 1}", output.neighbours[index])
        if output.along:
            windows = output.along[index].windows
            rows = [[w.start, w.end, w.corr_dim_wide, w.recurrence_radius, w.degenerate] for w in windows]
            print_table(f"Along document {index + 1}", ("from", "to", *names[3:5], "loops"), rows)
    if generation := result.generation:
        rows = [[sample.prompt, sample.text[:200], sample.looping] for sample in generation.samples]
        title = f"Continuations: gap {generation.gap:.2f}, {generation.canned_share:.0%} canned"
        print_table(title, ("prompt", "continuation", "loops"), rows)
    if output.stress:
        rows = [[point.prompt_tokens, point.corr_dim, point.geometry.corr_dim_wide] for point in output.stress]
        print_table("Stress test", ("prompt tokens", "corr_dim", "corr_dim_wide"), rows)


def _print_pairs(title: str, pairs: "Sequence[Recurrence]") -> None:
    rows = [
        [pair.distance, pair.first.position, pair.first.before, pair.second.position, pair.second.before]
        for pair in pairs
    ]
    print_table(title, ("distance", "at", "text", "at", "text"), rows)
