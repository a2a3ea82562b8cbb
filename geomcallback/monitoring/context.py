"""What a trainer integration gives the monitor, and what it gets back."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch

from geomcallback.history.records import Alert, Failure, ProbeRecord
from geomcallback.planning.protocols import ProbeSize, RunShape
from geomcallback.sinks.base import TrainerLogging


@dataclass(frozen=True, kw_only=True)
class TrainerContext:
    """What a trainer knows of its run.

    Attributes:
        directory: The first choice of log directory.
        run: The run's length and batch size.
        tokenizer: Used if the user gave none.
        evaluation: `EvaluationData`, or a dict of them. Measured if the user gave no texts.
        logging: The trainer's own writer, trackers and loggers.
        use_evaluation_weights: Returns a context in which the model has the weights that are evaluated and saved.
        get_training_dtype: Returns the dtype in which training computes the logits.
        list_checkpoints: Returns the step of each checkpoint by path. Default: those that were registered.
        curve_name: Identifies the curve in its log directory. Default: a random name.
        default_size: The sizes without a `protocol` option. Default: chosen by the run's length.
    """

    directory: str
    run: RunShape = field(default_factory=RunShape)
    tokenizer: object = None
    evaluation: object = None
    logging: TrainerLogging = field(default_factory=TrainerLogging)
    use_evaluation_weights: Callable[[], AbstractContextManager[object]] = nullcontext
    get_training_dtype: Callable[[], torch.dtype] = lambda: torch.float32
    list_checkpoints: Callable[[], Mapping[str, int]] | None = None
    curve_name: str | None = None
    default_size: ProbeSize | None = None


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """What one step produced. It is the same on every rank."""

    record: ProbeRecord | None = None
    failure: Failure | None = None
    alerts: tuple[Alert, ...] = ()
    should_save: bool = False
    should_stop: bool = False
