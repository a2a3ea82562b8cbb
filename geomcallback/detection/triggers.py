"""Watches the training loss and the gradient norm of each step, and asks for a health check when one is unusual."""

import math
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

from geomcallback.history.records import Trigger
from geomcallback.history.schema import JsonObject

_SMOOTHING = 1 / 32  # the weight of each step in the moving mean and variance
_WARMUP_STEP_COUNT = 12
_TRIGGER_SIGMAS = 4.0  # below the usual 6, as a trigger costs only a health check
_URGENT_SIGMAS = 6.0
_MAX_CREDIT = 10  # triggered checks in a burst; each scheduled check refunds one
_MIN_RELATIVE_STD = 1e-3


class StepSignals(NamedTuple):
    """The signals of one optimizer step, the same on every rank.

    Attributes:
        loss, grad_norm: None if the trainer gave none.
        may_be_skipped: Whether a loss scaler would skip the step if a value is not finite. None if unknown.
    """

    step: int
    loss: float | None
    grad_norm: float | None
    may_be_skipped: bool | None = False


@dataclass
class StepWatcher:
    """Scores each step against the moving mean and variance of earlier ones.

    Attributes:
        moments: The count, moving mean and moving variance of "loss" and "grad_norm".
        sums: The count and sum of each signal since the last probe or scheduled check.
        credit: The triggered checks that remain. An urgent spike of the loss may overdraw it.
    """

    moments: dict[str, list[float]] = field(default_factory=lambda: {"loss": [0, 0, 0], "grad_norm": [0, 0, 0]})
    sums: dict[str, list[float]] = field(
        default_factory=lambda: {"probe_loss": [0, 0], "health_loss": [0, 0], "health_grad_norm": [0, 0]}
    )
    credit: int = _MAX_CREDIT

    @classmethod
    def from_state_dict(cls, state: JsonObject | None) -> "StepWatcher":
        """Return the watcher that `state_dict` described, or a new one."""
        if state is None:
            return cls()
        return cls(deepcopy(state["moments"]), deepcopy(state["sums"]), state["credit"])

    def state_dict(self) -> JsonObject:
        """Return the state for a checkpoint. It shares its lists with this watcher."""
        return {"moments": self.moments, "sums": self.sums, "credit": self.credit}

    def observe(self, signals: StepSignals) -> Trigger | None:
        """Add one step, and return what is unusual about it."""
        _, loss, grad_norm, may_be_skipped = signals
        is_loss_finite = loss is None or math.isfinite(loss)
        if not is_loss_finite:
            return self._spend_credit("overflow", True) if may_be_skipped else "non_finite"
        loss_score = grad_score = 0.0
        if loss is not None:
            loss_score = self._update("loss", loss, "probe_loss", "health_loss")
        if grad_norm is not None:
            if not math.isfinite(grad_norm):
                if may_be_skipped is None:
                    return self._spend_credit("overflow", True)
                return None if may_be_skipped else "non_finite"
            grad_score = self._update("grad_norm", grad_norm, "health_grad_norm")
        if loss_score > _TRIGGER_SIGMAS or grad_score > _URGENT_SIGMAS:
            return self._spend_credit("spike", loss_score > _URGENT_SIGMAS)
        return self._spend_credit("fall", False) if loss_score < -_TRIGGER_SIGMAS else None

    def get_mean(self, name: str) -> float:
        """Return the mean of one of `sums`, or NaN if it is empty."""
        count, total = self.sums[name]
        return total / count if count else math.nan

    def reset_after_probe(self) -> None:
        """Start the next probe's mean."""
        self.sums["probe_loss"] = [0, 0]

    def reset_after_scheduled_check(self) -> None:
        """Start the next check's means."""
        self.sums["health_loss"], self.sums["health_grad_norm"] = [0, 0], [0, 0]
        self.credit = min(self.credit + 1, _MAX_CREDIT)

    def _spend_credit(self, trigger: Trigger, is_urgent: bool) -> Trigger | None:
        if self.credit <= (-_MAX_CREDIT if is_urgent else 0):
            return None
        self.credit -= 1
        return trigger

    def _update(self, name: str, value: float, *sum_names: str) -> float:
        """Return the distance of `value` from the moving mean, in standard deviations."""
        for sum_name in sum_names:
            sums = self.sums[sum_name]
            sums[0] += 1
            sums[1] += value
        count, mean, variance = self.moments[name]
        deviation, score = value - mean, 0.0
        if count >= _WARMUP_STEP_COUNT:
            std = max(math.sqrt(variance), _MIN_RELATIVE_STD * abs(mean), 1e-12)
            score = deviation / std
            # Clipped, so that the first step of a spike does not hide the next.
            deviation = max(-_TRIGGER_SIGMAS, min(_TRIGGER_SIGMAS, score)) * std
        weight = max(_SMOOTHING, 1 / (count + 1))
        self.moments[name] = [count + 1, mean + weight * deviation, (1 - weight) * (variance + weight * deviation**2)]
        return score
