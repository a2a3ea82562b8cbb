"""The harm that a triggered health check shows, which the `loss_spike` and `overfitting` rules share."""

from collections.abc import Callable
from dataclasses import dataclass

from geomcallback.detection.evidence import Anomaly, Evidence
from geomcallback.history.records import HealthRecord

DEFAULT_MIN_HARM = 0.4  # nats; a restart of the learning rate does less
_MIN_NOISE_MULTIPLE = 6
_CHANGED_DATA_FACTOR = 2.5  # on the minimum harm; adapting to new data raises the loss for a few steps
_HEALED_FRACTION = 0.25  # of the minimum harm


@dataclass(frozen=True, kw_only=True)
class SuddenHarm:
    """A jump of the held-out loss.

    Attributes:
        healthy, first, now: The last check without the harm, the first with it, and the new one.
        baseline_loss, healed_loss: The held-out loss before it, and that at which it is over.
        earlier_training_loss: The mean training loss before it.
    """

    healthy: HealthRecord
    first: HealthRecord
    now: HealthRecord
    baseline_loss: float
    healed_loss: float
    earlier_training_loss: float

    def build_anomaly(self, cause: str, get_escalation: Callable[[Evidence], str | None]) -> Anomaly:
        """Return a warning, whose description starts with `cause`."""
        onset_step = self.first.trigger_step or self.first.step
        # A step's loss belongs to the weights of the step before.
        last_unremarkable_step = onset_step - 2 if self.first.trigger else 0
        return Anomaly(
            onset_step=onset_step,
            last_healthy_step=max(min(self.healthy.step, onset_step - 1), last_unremarkable_step),
            description=f"{cause}, and the held-out loss went from {self.healthy.held_out_loss:.3f} at step "
            f"{self.healthy.step} to {self.now.held_out_loss:.3f}",
            severity="warning",
            is_resolved=lambda later: later.checks[-1].held_out_loss <= self.healed_loss,
            get_escalation=get_escalation,
            loss=self.now.held_out_loss,
        )


def find_sudden_harm(evidence: Evidence, min_harm: float) -> SuddenHarm | None:
    """Return the harm if the new record is a triggered check whose loss is `min_harm` above the recent checks'."""
    now = evidence.health
    if not (now and now.trigger):
        return None
    scheduled = [check for check in evidence.scheduled_checks if check.step < now.step][-3:]
    # In a fine-tune's first steps, unrelated text can get worse as fast as in a spike.
    if len(scheduled) < (3 if evidence.measures_builtin_text else 1):
        return None
    # The last scheduled check may already show the harm, so the comparison starts at the one before.
    recent = [check for check in evidence.checks if check.step >= scheduled[-2:][0].step]
    baseline = min(check.held_out_loss for check in recent)
    prior_increase = max(0, scheduled[1].held_out_loss - scheduled[0].held_out_loss) if len(scheduled) == 3 else 0
    noise = evidence.estimate_loss_noise(scheduled[-1].step)
    if not now.held_out_loss - baseline > max(min_harm + 2 * prior_increase, _MIN_NOISE_MULTIPLE * noise):
        return None
    healed_loss = baseline + max(_HEALED_FRACTION * min_harm, 2 * noise)
    index = max(index for index, check in enumerate(recent) if check.held_out_loss <= healed_loss)
    earlier_training_loss = [check for check in scheduled if check.step <= recent[index].step][-1].training_loss
    # A training loss that jumped while the model was still unharmed came from the data.
    has_data_changed = any(check.trigger_loss > earlier_training_loss + min_harm for check in recent[: index + 1])
    if has_data_changed and now.held_out_loss - baseline < _CHANGED_DATA_FACTOR * min_harm:
        return None
    return SuddenHarm(
        healthy=recent[index],
        first=recent[index + 1],
        now=now,
        baseline_loss=baseline,
        healed_loss=healed_loss,
        earlier_training_loss=earlier_training_loss,
    )
