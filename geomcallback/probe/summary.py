"""Reduces a group of trajectories to results on the host, with one transfer."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from torch import Tensor

from geomcallback.geometry.degeneration import SegmentStatistics
from geomcallback.geometry.rank import compute_effective_ranks
from geomcallback.geometry.records import Recurrence
from geomcallback.geometry.recurrences import build_recurrences, build_state_map
from geomcallback.metrics.registry import METRIC_SPECS
from geomcallback.probe.extras import ExtraGuard
from geomcallback.probe.loops import is_looping
from geomcallback.probe.results import DocumentResult, States, compute_perplexity
from geomcallback.probe.trajectory import Trajectory
from geomcallback.probe.transfers import copy_to_host

# Independent noise of this fraction of r(10) raises the slope by about 2%: 2 * (0.15 / 1.5)^2 at mid-range.
_ROUNDING_LIMIT = 0.15
_ROUNDING_MESSAGE = "rounding in the logits"
_MAX_RANK_ROWS = 2048  # bounds the eigenvalue problem for wide models


@dataclass(frozen=True, kw_only=True)
class SummaryOptions:
    keep_states: bool = False
    map_first: bool = False
    recurrence_count: int = 10
    guard: ExtraGuard = field(default_factory=ExtraGuard)


def summarize_trajectories(
    trajectories: Sequence[Trajectory], strides: Mapping[int, int], skipped: Set[int], options: SummaryOptions
) -> dict[int, DocumentResult]:
    """Return results by document index. Those in `skipped` get only their loss and their text's statistics."""
    ranked = {t.document.index: t.features.hidden for t in trajectories if t.document.index not in skipped}
    ranks: dict[int, Tensor] = options.guard.compute("hidden_rank", lambda: _compute_hidden_ranks(ranked), {})
    tensors = []
    for trajectory in trajectories:
        features = trajectory.features
        rank = ranks.get(trajectory.document.index, features.rounding.new_full((), math.nan))
        tensors += [features.surprisal[:-1], features.mean_logit.mean(), features.rounding.median(), rank]
    arrays, results = iter(copy_to_host(tensors)), {}
    for trajectory in trajectories:
        index = trajectory.document.index
        surprisal, (mean_logit,), (rounding,), (hidden_rank,) = (next(arrays) for _ in range(4))
        if index in skipped:
            trajectory, mean_logit = replace(trajectory, fit=None, fit_error=None), math.nan
        elif trajectory.fit and (ratio := rounding / trajectory.fit.integral.fit_from) > _ROUNDING_LIMIT:
            message = (
                f"{_ROUNDING_MESSAGE} (mean {mean_logit:.4g}) is {ratio:.0%} of the distance between the closest "
                f"states, over the limit of {_ROUNDING_LIMIT:.0%}, and would be measured as dimension. If they came "
                "from 16-bit arithmetic, compute them in float32, or pass the model to measure()"
            )
            trajectory = replace(trajectory, fit=None, fit_error=message)
        results[index] = _build_result(
            trajectory,
            options,
            is_skipped=index in skipped,
            stride=strides[index],
            surprisal=surprisal.astype(np.float32),
            mean_logit=float(mean_logit),
            hidden_rank=float(hidden_rank),
        )
    return results


def is_rejected_for_rounding(result: DocumentResult) -> bool:
    """Return whether `result` has no fit only because its logits have too few bits."""
    return (result.problem or "").startswith(_ROUNDING_MESSAGE)


def _compute_hidden_ranks(matrices: Mapping[int, Tensor]) -> dict[int, Tensor]:
    rows = {i: matrix[:: math.ceil(len(matrix) / _MAX_RANK_ROWS)] for i, matrix in matrices.items() if matrix.numel()}
    return dict(zip(rows, compute_effective_ranks(list(rows.values())).float(), strict=True)) if rows else {}


def _build_result(
    trajectory: Trajectory,
    options: SummaryOptions,
    *,
    is_skipped: bool,
    stride: int,
    surprisal: np.ndarray,
    mean_logit: float,
    hidden_rank: float,
) -> DocumentResult:
    document, fit, guard, positions = trajectory.document, trajectory.fit, options.guard, trajectory.fitted_positions
    statistics = SegmentStatistics.from_fit(fit, 0, len(document.ids), len(positions))
    states, state_map, metrics = None, None, {}
    if not is_skipped:
        if options.keep_states:
            states = States(trajectory.states.cpu(), document.ids, positions, document.decode)
        if options.map_first and document.index == 0:
            build_map = partial(build_state_map, trajectory.states, document.ids, document.decode)
            state_map = guard.compute("the state map", build_map, None)
        for spec in METRIC_SPECS:
            if spec.compute:
                metrics[spec.name] = guard.compute(spec.name, lambda: float(spec.compute(trajectory)), math.nan)  # type: ignore[misc]  # noqa: B023
    return DocumentResult(
        source=document.document.source,
        tokens=len(document.ids),
        joined=document.document.joined,
        points=len(positions),
        stride=stride,
        corr_dim=statistics.corr_dim,
        corr_dim_wide=statistics.corr_dim_wide,
        recurrence_radius=statistics.recurrence_radius,
        fit_r2=fit.r_squared if fit else math.nan,
        perplexity=compute_perplexity([surprisal]),
        problem=trajectory.fit_error,
        skipped=is_skipped,
        looping=not is_skipped and is_looping(document, fit, statistics),
        hidden_rank=hidden_rank,
        mean_logit=mean_logit,
        metrics=metrics,
        byte_entropy=guard.compute("byte_entropy", lambda: document.byte_entropy, None),
        degeneration=statistics,
        recurrences=guard.compute("recurrences", partial(_build_recurrences, trajectory, options.recurrence_count), ()),
        integral=fit.integral if fit else None,
        surprisal=surprisal,
        closest_pairs=fit.closest_pairs if fit else np.empty((0, 2), dtype=int),
        states=states,
        state_map=state_map,
    )


def _build_recurrences(trajectory: Trajectory, count: int) -> tuple[Recurrence, ...]:
    fit, document = trajectory.fit, trajectory.document
    if fit is None:
        return ()
    return build_recurrences(fit.closest_pairs[:count], fit.closest_distances[:count], document.ids, document.decode)
