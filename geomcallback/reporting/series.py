"""Converts a run to the JSON that report.js draws. Each position is given in steps and, if known, in tokens."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, pairwise
from typing import TypedDict

import numpy as np

from geomcallback.geometry.records import CorrelationIntegral
from geomcallback.history.records import ProbeRecord, Stage
from geomcallback.history.run_history import RunHistory
from geomcallback.reporting.charts import TIMELINE_TAGS, TRAINING_LOSS_TAG
from geomcallback.reporting.episodes import Episode
from geomcallback.reporting.verdict import format_stage

INTERRUPTED_STAGE = "interrupted"  # undetermined because of a critical fault
_INTEGRAL_COUNT = 8
_FITTED_POINT_COUNT = 8


class Positions(TypedDict):
    """Points on the x axis. `tokens` is None if the run has no token counts."""

    steps: list[int]
    tokens: list[int] | None


class Table(TypedDict):
    """The probes or the health checks of one branch. A line breaks at the rows `gaps`, and skips other nulls."""

    x: Positions
    columns: dict[str, list[float | None]]
    gaps: list[int]
    partial_rows: dict[int, str]  # probes that measured only some documents, with how many
    is_rolled_back: bool


class RunSeries(TypedDict):
    """Everything that is drawn for one run."""

    tables: list[Table]
    stages: list[dict[str, object]]
    episodes: list[dict[str, object]]
    integrals: list[dict[str, object]]


class _TokenScale:
    """Converts steps to tokens. Only probes count tokens, so other steps are interpolated, or extrapolated."""

    def __init__(self, probes: Iterable[ProbeRecord]) -> None:
        counts = {0: 0} | {probe.step: probe.tokens_seen for probe in probes if probe.tokens_seen is not None}
        self._steps, self._tokens = np.array(sorted(counts.items()), dtype=float).T

    def convert_steps(self, steps: Sequence[int]) -> Positions:
        if len(self._steps) < 2 or not self._tokens[-1]:
            return {"steps": list(steps), "tokens": None}
        last_rate = (self._tokens[-1] - self._tokens[-2]) / (self._steps[-1] - self._steps[-2])
        extra_steps = np.maximum(np.array(steps) - self._steps[-1], 0)
        tokens = np.interp(steps, self._steps, self._tokens) + last_rate * extra_steps
        return {"steps": list(steps), "tokens": tokens.round().astype(int).tolist()}


def build_series(run_history: RunHistory, episodes: Sequence[Episode]) -> RunSeries:
    """Return the tables, stage spans, episodes and correlation integrals of a run."""
    scale = _TokenScale(run_history.history)
    tables = _build_tables(run_history, scale, is_rolled_back=False)
    for branch in run_history.abandoned:
        first_step = branch.entries[0].step
        probes = [*(probe for probe in run_history.history if probe.step < first_step), *branch.history]
        tables += _build_tables(branch, _TokenScale(probes), is_rolled_back=True)
    return {
        "tables": tables,
        "stages": _list_stage_spans(run_history.history, scale),
        "episodes": [
            {
                "name": episode.name,
                "status": episode.status,
                "severity": episode.alert.severity,
                "span": scale.convert_steps([episode.alert.since, episode.end_step]),
                "x": scale.convert_steps([alert.step for alert in episode.alerts]),
                "alerts": [{"severity": alert.severity, "message": alert.message} for alert in episode.alerts],
            }
            for episode in episodes
        ],
        "integrals": _sample_integrals(run_history.history),
    }


def _build_tables(branch: RunHistory, scale: _TokenScale, is_rolled_back: bool) -> list[Table]:
    checks, probes = branch.health_checks, branch.history
    check_rows, probe_rows = [check.scalars for check in checks], [probe.scalars for probe in probes]
    if not any(TRAINING_LOSS_TAG in row for row in check_rows):
        for row, probe in zip(probe_rows, probes, strict=True):
            row[TRAINING_LOSS_TAG] = probe.training_loss
    check_table: Table = {
        "x": scale.convert_steps([check.step for check in checks]),
        "columns": _build_columns(check_rows),
        "gaps": [index for index, check in enumerate(checks) if not check.is_finite],
        "partial_rows": {},
        "is_rolled_back": is_rolled_back,
    }
    probe_table: Table = {
        "x": scale.convert_steps([probe.step for probe in probes]),
        "columns": _build_columns(probe_rows),
        "gaps": [index for index, probe in enumerate(probes) if probe.problem],
        "partial_rows": {
            index: f"{len(probe.measured_documents)} of {len(probe.document_dimensions)} documents"
            for index, probe in enumerate(probes)
            if 0 < len(probe.measured_documents) < len(probe.document_dimensions)
        },
        "is_rolled_back": is_rolled_back,
    }
    return [table for table in (probe_table, check_table) if table["x"]["steps"]]


def _build_columns(rows: Sequence[Mapping[str, float]]) -> dict[str, list[float | None]]:
    tags = sorted(set().union(*rows).difference(TIMELINE_TAGS))
    columns = {tag: _round_values(row.get(tag, math.nan) for row in rows) for tag in tags}
    return {tag: column for tag, column in columns.items() if column.count(None) < len(column)}


def _round_values(values: Iterable[float]) -> list[float | None]:
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in values]


def _list_stage_spans(probes: Sequence[ProbeRecord], scale: _TokenScale) -> list[dict[str, object]]:
    """A probe's stage describes the steps since the probe before it."""

    def get_label(pair: tuple[ProbeRecord, ProbeRecord]) -> str:
        probe = pair[1]
        is_faulty = probe.alert_level == 2 or not math.isfinite(probe.perplexity)
        return INTERRUPTED_STAGE if probe.stage == Stage.UNDETERMINED and is_faulty else format_stage(probe.stage)

    groups = ((label, list(pairs)) for label, pairs in groupby(pairwise(probes), get_label))
    return [
        {"name": label, "span": scale.convert_steps([pairs[0][0].step, pairs[-1][1].step])} for label, pairs in groups
    ]


def _sample_integrals(probes: Sequence[ProbeRecord]) -> list[dict[str, object]]:
    integrals = [(probe.step, probe.integral) for probe in probes if probe.integral]
    indices = np.linspace(0, len(integrals) - 1, min(_INTEGRAL_COUNT, len(integrals))).round().astype(int)
    return [_convert_integral(*integrals[index]) for index in indices]


def _convert_integral(step: int, integral: CorrelationIntegral) -> dict[str, object]:
    fitted_radii = np.geomspace(integral.fit_from, integral.fit_to, _FITTED_POINT_COUNT)
    fitted_shares = np.exp(np.interp(np.log(fitted_radii), np.log(integral.radii), np.log(integral.shares)))
    return {
        "step": step,
        "curve": {"x": _round_values(integral.radii), "y": _round_values(integral.shares)},
        "fit": {"x": _round_values(fitted_radii), "y": _round_values(fitted_shares)},
    }
