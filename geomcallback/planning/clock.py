"""Measured durations, which thin the plan where operation counts are too optimistic."""

import math
from dataclasses import dataclass


@dataclass
class ClockBudget:
    """The seconds that measurements and training have taken in this process."""

    max_overhead: float
    measurement_seconds: float = 0.0
    last_probe_seconds: float = 0.0
    training_seconds: float = 0.0
    step_count: int = 0

    def compute_min_gap(self, remaining_steps: int | None) -> float:
        """Return the steps between probes at which the whole run stays within `max_overhead`."""
        if not self.step_count or not self.training_seconds:
            return 0
        seconds_per_step = self.max_overhead * self.training_seconds / self.step_count
        if remaining_steps:
            # The last step is always probed, so its cost is reserved.
            excess = self.measurement_seconds + self.last_probe_seconds - self.max_overhead * self.training_seconds
            seconds_per_step -= excess / remaining_steps
        return self.last_probe_seconds / seconds_per_step if seconds_per_step > 0 else math.inf
