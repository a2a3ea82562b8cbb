"""Decides when to measure, and how much a probe may spend. It reads no clock and no model."""

import math
from dataclasses import dataclass
from itertools import pairwise

from geomcallback.planning.cost import CostModel
from geomcallback.planning.protocols import RunShape
from geomcallback.planning.schedule import (
    MIN_PROBE_COUNT,
    build_log_linear_steps,
    get_next_multiple,
    snap_to_checkpoint,
)

_MAX_EVEN_PROBE_COUNT = 250
_DENSE_PROBE_COUNT = 60  # a probe measures fewer documents rather than let the count fall below this
_BUDGET_MARGIN = 0.97  # the next probe's cost is known only approximately
_MIN_EXACT_DOCUMENT_COUNT = 30  # a budget that covers this many pays for a dimension at the earliest probes too
_OPEN_ENDED_INTERVAL = 1000  # steps, if neither the run's length nor its batch size is known
_MIN_HEALTH_INTERVAL = 20
_MIN_HEALTH_COUNT, _MAX_HEALTH_COUNT = 50, 1000
_HEALTH_BUDGET_FRACTION = 0.05


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The measurements so far.

    Attributes:
        spent_tokens: The cost of all probes and health checks.
        last_probe_step: None before the first probe.
        last_probe_cost: The cost of that probe.
        last_probe_was_limited: Whether its token budget left it without a dimension.
        last_health_step: The step of the last scheduled health check.
        min_gap: The steps between probes that the clock allows.
        checkpoint_interval: The steps between checkpoints.
    """

    spent_tokens: float = 0
    last_probe_step: int | None = None
    last_probe_cost: float = 0
    last_probe_was_limited: bool = False
    last_health_step: int | None = None
    min_gap: float = 0
    checkpoint_interval: int | None = None


@dataclass(frozen=True)
class ProbeLimits:
    """A probe gives `min_document_count` documents a dimension, and more while it stays within `token_budget`."""

    token_budget: int | None = None
    min_document_count: int = 0


@dataclass(frozen=True, kw_only=True)
class Planner:
    """The schedule of one run.

    Attributes:
        run: The run's shape.
        costs: The cost model.
        health_tokens: The cost of one health check, or 0 if there are none.
        max_overhead: The fraction of training operations that measurements may add.
        probe_interval: A fixed number of steps between probes, or None to plan them.
        may_skip_documents: Whether a probe may leave out documents that need narrow strides.
    """

    run: RunShape
    costs: CostModel
    health_tokens: int
    max_overhead: float
    probe_interval: int | None = None
    may_skip_documents: bool = False

    @property
    def budget_per_step(self) -> float:
        """The forward tokens that one training step pays for, or 0 if unknown."""
        return self.max_overhead * self.costs.training_pass_count * (self.run.tokens_per_step or 0)

    @property
    def total_budget(self) -> float:
        """The forward tokens that the whole run pays for, or 0 if unknown."""
        return self.budget_per_step * (self.run.total_steps or 0)

    def get_next_probe_step(self, progress: Progress) -> int:
        """Return the step of the next probe."""
        step, total = progress.last_probe_step, self.run.total_steps
        if step is None:
            return 0
        if self.probe_interval:
            planned = get_next_multiple(step, self.probe_interval)
            return min(planned, total) if total and step < total else planned
        if not total or step >= total:
            return self._get_open_ended_step(step, progress)
        required_steps = [other for other in self._list_required_steps(total, progress) if other > step]
        affordable_count = int(self._get_remaining_budget(step, progress) // self._get_probe_cost(progress))
        count = min(affordable_count, (total - step) / max(progress.min_gap, total / _MAX_EVEN_PROBE_COUNT))
        if count <= len(required_steps):
            return required_steps[0]
        even_gap = (total - step) / math.ceil(count)
        if progress.last_probe_was_limited and step:
            return 2 * step if 3 * step <= required_steps[0] else required_steps[0]
        if step:
            gap = min(even_gap, step / 2 if count >= _DENSE_PROBE_COUNT else step)
        else:
            gap = self._get_first_gap(total, even_gap)
        planned = snap_to_checkpoint(step + max(1, round(gap)), gap / 2, progress.checkpoint_interval)
        return min(planned, total)

    def get_next_health_step(self, progress: Progress) -> float:
        """Return the step of the next scheduled health check, or infinity if there are none."""
        step, total = progress.last_health_step, self.run.total_steps
        if not self.health_tokens:
            return math.inf
        if step is None:
            return 0
        interval = self._get_health_interval(step, progress)
        candidates = [get_next_multiple(step, interval)]
        if total and step < total:
            candidates.append(total)
        if (progress.checkpoint_interval or 0) >= interval:
            candidates.append(get_next_multiple(step, progress.checkpoint_interval or interval))
        return min(candidates)

    def get_probe_limits(self, step: int, progress: Progress) -> ProbeLimits:
        """Return what the probe at `step` may spend."""
        total, shared_tokens = self.run.total_steps, self.costs.shared_probe_tokens
        if not self.may_skip_documents or self.probe_interval:
            return ProbeLimits()
        if not total or not self.total_budget:
            return ProbeLimits(2 * shared_tokens, 1)
        target_count = min(max(self.total_budget / (1.5 * shared_tokens), _DENSE_PROBE_COUNT), 300)
        remaining_count = max(1, target_count * (total - step) / total)
        token_budget = max(self._get_remaining_budget(step, progress) / remaining_count, 1.25 * shared_tokens)
        needs_dimension = self._affords_early_dimensions or step >= self._list_required_steps(total, progress)[-10:][0]
        return ProbeLimits(int(token_budget), int(needs_dimension))

    def estimate_plan(self) -> tuple[int, float] | None:
        """Return the expected number of probes and their total cost, or None for a run of unknown length."""
        total, costs = self.run.total_steps, self.costs
        if not total:
            return None
        exact_tokens = len(costs.document_lengths) * costs.exact_document_tokens
        cost = costs.compute_probe_cost(costs.shared_probe_tokens if self.may_skip_documents else exact_tokens)
        count, step = (1 + math.ceil(total / self.probe_interval), total) if self.probe_interval else (1, 0)
        while step < total:
            step = self.get_next_probe_step(
                Progress(spent_tokens=count * cost, last_probe_step=step, last_probe_cost=cost)
            )
            count += 1
        health_count = 1 + math.ceil(total / self._get_health_interval(0, Progress()))
        return count, count * cost + health_count * self.health_tokens

    @property
    def _affords_early_dimensions(self) -> bool:
        exact_budget = _MIN_EXACT_DOCUMENT_COUNT * self.costs.exact_document_tokens
        return not self.may_skip_documents or self.total_budget >= exact_budget

    def _get_first_gap(self, total: int, even_gap: float) -> float:
        if self._affords_early_dimensions:
            return min(even_gap, total / _DENSE_PROBE_COUNT) / 128
        return total / 256  # each earlier probe would cost a full pass, and give no dimension

    def _get_probe_cost(self, progress: Progress) -> float:
        shared_cost = self.costs.compute_probe_cost(self.costs.shared_probe_tokens)
        return shared_cost if progress.last_probe_was_limited else progress.last_probe_cost or shared_cost

    def _get_remaining_budget(self, step: int, progress: Progress) -> float:
        """The budget of the probes after `step`."""
        health_count = max(0, (self.run.total_steps or 0) - step) / self._get_health_interval(step, progress) + 1
        return _BUDGET_MARGIN * self.total_budget - progress.spent_tokens - health_count * self.health_tokens

    def _list_required_steps(self, total: int, progress: Progress) -> list[int]:
        """The steps of a run that is too short for its budget. The last ten have a dimension."""
        if self._affords_early_dimensions:
            steps = build_log_linear_steps(MIN_PROBE_COUNT, total)
        else:
            steps = sorted({0, total // 40, total // 20, *(total * index // 10 for index in range(1, 11))})
        snapped = (
            snap_to_checkpoint(step, (step - previous - 1) / 2, progress.checkpoint_interval)
            for previous, step in pairwise(steps[:-1])
        )
        return sorted({0, *(min(step, total) for step in snapped), total})

    def _get_open_ended_step(self, step: int, progress: Progress) -> int:
        interval = self._get_probe_cost(progress) / self.budget_per_step if self.budget_per_step else None
        gap = max(1, min(step, max(interval or _OPEN_ENDED_INTERVAL, progress.min_gap)))
        return snap_to_checkpoint(step + math.ceil(gap), gap / 2, progress.checkpoint_interval)

    def _get_health_interval(self, step: int, progress: Progress) -> int:
        run_length = max(self.run.total_steps or 0, step)
        longest = max(_MIN_HEALTH_INTERVAL, run_length // _MIN_HEALTH_COUNT)
        if not (self.budget_per_step and self.health_tokens) or progress.min_gap > run_length / _MIN_HEALTH_COUNT:
            return longest
        affordable = self.health_tokens / (_HEALTH_BUDGET_FRACTION * self.budget_per_step)
        return min(longest, math.ceil(max(_MIN_HEALTH_INTERVAL, affordable, run_length / _MAX_HEALTH_COUNT)))
