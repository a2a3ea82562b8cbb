"""The records of a run. A number that was not measured is NaN, and absent from `scalars`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Literal

from geomcallback.geometry.records import CorrelationIntegral, Recurrence

type Severity = Literal["warning", "critical"]
type TextSource = Literal["texts", "evaluation", "builtin"]
type Trigger = Literal["spike", "fall", "non_finite", "overflow"]


class Stage(StrEnum):
    """A stage of training. It equals its name, and `int(stage)` is the number logged as `geom/stage`."""

    UNDETERMINED = "undetermined"
    LOCAL = "local"
    LONG_RANGE = "long_range"
    COMPRESSION = "compression"
    CAPACITY_BOUNDARY = "capacity_boundary"

    def __int__(self) -> int:
        return list(Stage).index(self)


@dataclass(frozen=True, kw_only=True)
class Alert:
    """A fault in the run. An escalation is a second alert with the same `kind` and `since`.

    Attributes:
        kind: The name of the rule that fired.
        step: The step at which it fired.
        since: The first step that showed the fault.
        message: What was measured.
        last_healthy_step: The last step before the fault at which no alert was in force.
        checkpoint: The path of the latest healthy checkpoint that existed when the alert fired.
        severity: "warning" or "critical".
        action: What to try.
    """

    kind: str
    step: int
    since: int
    message: str
    last_healthy_step: int | None = None
    checkpoint: str | None = None
    severity: Severity = "critical"
    action: str = ""

    def __str__(self) -> str:
        return f"{self.kind} alert at step {self.step} ({self.severity}). {self.message} {self.action}".rstrip()


@dataclass(frozen=True, kw_only=True)
class MeasurementProtocol:
    """What one curve measures. Two curves are comparable only if their protocols match.

    Attributes:
        documents: The maximum number of documents in each set.
        tokens: The maximum length of a document.
        context: The number of tokens that each prediction sees.
        digest: A hash of the token ids, set by set.
        lengths: The length of each document.
        joined: Whether any document was made from several records.
        name: "standard" or "small", if the sizes came from that protocol.
        source: Where the documents came from: "texts", "evaluation" or "builtin".
        requested_context: The `context` option, before it was capped.
    """

    documents: int
    tokens: int
    context: int
    digest: str
    lengths: tuple[int, ...]
    joined: bool
    name: str | None = field(default=None, compare=False)
    source: TextSource | None = field(default=None, compare=False)
    requested_context: int | None = field(default=None, compare=False)

    def matches(self, other: "MeasurementProtocol") -> bool:
        """Return whether both protocols measure the same token ids at the same context."""
        return (self.digest, self.context) == (other.digest, other.context)

    def __str__(self) -> str:
        shortest, longest = min(self.lengths), max(self.lengths)
        tokens = f"{longest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
        kind = "joined document" if self.joined else "document"
        plural = "s" * (len(self.lengths) > 1)
        return f"{len(self.lengths)} {kind}{plural} of {tokens} tokens, context {self.context} (ids {self.digest[:8]})"


@dataclass(frozen=True, kw_only=True)
class Header:
    """The identity of a curve. A resumed run finds its log directory by `curve`."""

    curve: str
    protocol: MeasurementProtocol
    vocabulary: int


@dataclass(frozen=True, kw_only=True)
class Failure:
    """A probe that could not be run."""

    step: int
    message: str


@dataclass(frozen=True, eq=False)
class _MeasuredRecord:
    """Compares NaN as equal to NaN, so that a record equals its stored copy."""

    def __eq__(self, other: object) -> bool:
        names = [item.name for item in fields(self) if item.compare]
        return type(other) is type(self) and all(_are_equal(getattr(self, x), getattr(other, x)) for x in names)


@dataclass(frozen=True, kw_only=True, eq=False)
class ProbeRecord(_MeasuredRecord):
    """One probe.

    Attributes:
        step: The number of completed optimizer steps.
        corr_dim: The mean correlation dimension of the measured documents.
        corr_dim_stderr: Its standard error.
        perplexity: Pooled over all documents.
        repetition_accuracy: The accuracy of in-context copying.
        stage: The stage of training.
        guarded_loss: The value on which to select a checkpoint.
        document_dimensions: The dimension of each document.
        document_losses: The mean loss of each document, in nats.
        measured_documents: The indices of the documents whose dimension the budget allowed for.
        strides: The stride of each document.
        measures: The value of every metric, by tag.
        problem: Why a measured document has no dimension.
        training_loss: The mean training loss since the previous probe.
        tokens_seen: The run's training tokens so far.
        alert_level: 0 if no alert is in force, 1 for a warning, 2 for a critical alert.
        seconds: The duration of the probe.
    """

    step: int
    corr_dim: float = math.nan
    corr_dim_stderr: float = math.nan
    perplexity: float = math.nan
    repetition_accuracy: float = math.nan
    stage: Stage = Stage.UNDETERMINED
    guarded_loss: float = math.nan
    document_dimensions: tuple[float, ...] = field(default=(), repr=False)
    document_losses: tuple[float, ...] = field(default=(), repr=False)
    measured_documents: tuple[int, ...] = field(default=(), repr=False)
    strides: tuple[int, ...] = field(default=(), repr=False)
    measures: Mapping[str, float] = field(default_factory=dict, repr=False)
    integral: CorrelationIntegral | None = field(default=None, repr=False)
    recurrences: tuple[Recurrence, ...] = field(default=(), repr=False)
    samples: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # prompt and continuation
    problem: str | None = None
    # These describe the run and not the weights, so a sweep's record equals the live one without them.
    training_loss: float = field(default=math.nan, repr=False, compare=False)
    tokens_seen: int | None = field(default=None, repr=False, compare=False)
    alert_level: int = field(default=0, repr=False, compare=False)
    seconds: float = field(default=0.0, compare=False)

    @property
    def scalars(self) -> dict[str, float]:
        """Every logged number, by tag."""
        values = {
            "geom/stage": int(self.stage),
            "geom/alert": self.alert_level,
            "geom_select/guarded_loss": self.guarded_loss,
            "geom_probe/tokens_seen": self.tokens_seen,
            "geom_probe/seconds": self.seconds,
        }
        return {**self.measures, **_filter_finite(values)}


@dataclass(frozen=True, kw_only=True, eq=False)
class HealthRecord(_MeasuredRecord):
    """One health check.

    Attributes:
        step: The number of completed optimizer steps.
        held_out_loss: The mean loss on the check's tokens, in nats.
        predictive_entropy: The mean entropy of the model's predictions on them.
        max_attention_logit: The largest attention logit.
        attention_layer: The index of the attention call in which it occurred.
        attention_entropy: The entropy of the attention weights.
        mean_logit: The mean output logit.
        logit_spacing: The gap between neighbouring values of the training dtype at `mean_logit`.
        causality_leak: How far later tokens move earlier predictions, relative to their own.
        training_loss: The mean training loss since the previous scheduled check.
        grad_norm: The mean gradient norm over the same steps.
        is_scheduled: False if only a step signal caused the check.
        trigger: What was unusual about the latest step signals.
        trigger_step: The step of those signals.
        trigger_loss: The training loss of that step.
        is_finite: False if the model's outputs held NaN or infinity.
        forward_tokens: The tokens that the check ran through the model.
        alert_level: 0 if no alert is in force, 1 for a warning, 2 for a critical alert.
        seconds: The duration of the check.
    """

    step: int
    held_out_loss: float = math.nan
    predictive_entropy: float = math.nan
    max_attention_logit: float = math.nan
    attention_layer: int | None = None
    attention_entropy: float = math.nan
    mean_logit: float = math.nan
    logit_spacing: float = math.nan
    causality_leak: float = math.nan
    training_loss: float = math.nan
    grad_norm: float = math.nan
    is_scheduled: bool = True
    trigger: Trigger | None = None
    trigger_step: int | None = None
    trigger_loss: float = math.nan
    is_finite: bool = True
    forward_tokens: int = 0
    alert_level: int = 0
    seconds: float = field(default=0.0, compare=False)

    @property
    def scalars(self) -> dict[str, float]:
        """Every logged number, by tag."""
        values = {
            "geom/alert": self.alert_level,
            "geom_health/held_out_loss": self.held_out_loss,
            "geom_health/predictive_entropy": self.predictive_entropy,
            "geom_health/max_attention_logit": self.max_attention_logit,
            "geom_health/attention_entropy": self.attention_entropy,
            "geom_health/mean_logit": self.mean_logit,
            "geom_health/causality_leak": self.causality_leak,
            "geom_health/training_loss": self.training_loss,
            "geom_health/grad_norm": self.grad_norm,
        }
        return _filter_finite(values)


type Entry = ProbeRecord | HealthRecord | Alert | Failure


def _are_equal(first: object, second: object) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return first == second or (first != first and second != second)


def _filter_finite(values: Mapping[str, float | None]) -> dict[str, float]:
    return {tag: float(value) for tag, value in values.items() if value is not None and math.isfinite(value)}
