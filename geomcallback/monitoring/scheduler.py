"""Follows the planner through a run: what has been spent, and what is due."""

import math
import time
from dataclasses import replace

from geomcallback.distributed import DistributedContext
from geomcallback.history.records import Entry, Failure, HealthRecord, ProbeRecord
from geomcallback.history.run_history import RunHistory
from geomcallback.planning.clock import ClockBudget
from geomcallback.planning.planner import Planner, Progress
from geomcallback.probe.probe import ProbeRequest


class Scheduler:
    """Every rank makes the same calls, and gets the same steps.

    Attributes:
        next_probe_step, next_health_step: The steps from which each measurement is due.
    """

    def __init__(self, planner: Planner, run_history: RunHistory, distributed: DistributedContext) -> None:
        self.planner = planner
        self._run_history, self._distributed = run_history, distributed
        self._clock = ClockBudget(planner.max_overhead)
        self._progress = Progress(checkpoint_interval=planner.run.checkpoint_interval)
        self._training_start: tuple[int, float] | None = None  # the step and the time at which training continued
        self._last_checkpoint_step = 0
        for entry in run_history.entries:
            self._add_cost(entry)
        self._plan()

    def build_request(self, step: int) -> ProbeRequest:
        """Return the request for a probe at `step`."""
        limits = self.planner.get_probe_limits(step, self._progress)
        history, last_step, total = self._run_history.history, self._run_history.last_step, self.planner.run.total_steps
        map_steps = [total / 10, total / 2, total] if total else [10**power for power in range(3, 9)]
        return ProbeRequest(
            repetition=True,
            map_first=last_step is None or any(last_step < map_step <= step for map_step in map_steps),
            token_budget=limits.token_budget,
            min_document_count=limits.min_document_count,
            previous_strides=history[-1].strides if history else (),
        )

    def pause_training_clock(self, step: int) -> None:
        """Note that a measurement starts at `step`."""
        if self._training_start is not None:
            self._clock.step_count += step - self._training_start[0]
            self._clock.training_seconds += time.perf_counter() - self._training_start[1]
        self._training_start = None

    def advance(self, step: int, entries: list[Entry], seconds: float) -> None:
        """Plan the next measurements, after those at `step` gave `entries` and took `seconds`."""
        clock, total = self._clock, self.planner.run.total_steps
        clock.measurement_seconds += seconds
        for entry in entries:
            self._add_cost(entry)
        if any(isinstance(entry, ProbeRecord) for entry in entries) and not self.planner.probe_interval:
            clock.last_probe_seconds = seconds
            # One clock decides, or the ranks would measure at different steps.
            min_gap = self._distributed.broadcast_from_rank_zero(lambda: clock.compute_min_gap(total and total - step))
            self._progress = replace(self._progress, min_gap=min_gap)
        self._plan(keeps_probe=not any(isinstance(entry, (ProbeRecord, Failure)) for entry in entries))
        self._training_start = (step, time.perf_counter())

    def note_checkpoint(self, step: int) -> None:
        """Infer the checkpoint interval, where the trainer did not state it. It applies from the next probe on."""
        interval, self._last_checkpoint_step = step - self._last_checkpoint_step, step
        if not self.planner.run.checkpoint_interval and interval > 0 and step % interval == 0:
            self._progress = replace(self._progress, checkpoint_interval=interval)

    def _plan(self, keeps_probe: bool = False) -> None:
        progress = self._progress
        if not keeps_probe or progress.last_probe_step is None:
            self.next_probe_step = self.planner.get_next_probe_step(progress)
        self.next_health_step = self.planner.get_next_health_step(progress)

    def _add_cost(self, entry: Entry) -> None:
        progress = self._progress
        if isinstance(entry, HealthRecord):
            last_step = entry.step if entry.is_scheduled else progress.last_health_step
            spent_tokens = progress.spent_tokens + entry.forward_tokens
            self._progress = replace(progress, spent_tokens=spent_tokens, last_health_step=last_step)
        elif isinstance(entry, ProbeRecord) and "geom_probe/forward_tokens" in entry.measures:
            cost = self.planner.costs.compute_probe_cost(entry.measures["geom_probe/forward_tokens"])
            self._progress = replace(
                progress,
                spent_tokens=progress.spent_tokens + cost,
                last_probe_step=entry.step,
                last_probe_cost=cost,
                last_probe_was_limited=not entry.measured_documents and math.isfinite(entry.perplexity),
            )
        elif isinstance(entry, (ProbeRecord, Failure)):  # its cost is unknown, so assume that of the one before
            spent_tokens = progress.spent_tokens + progress.last_probe_cost
            self._progress = replace(progress, spent_tokens=spent_tokens, last_probe_step=entry.step)
