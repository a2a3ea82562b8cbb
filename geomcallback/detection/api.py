"""Stages and alerts for curves that were measured elsewhere."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from geomcallback.detection.detector import Detector
from geomcallback.detection.rules import build_rules
from geomcallback.geometry.arrays import to_float_array
from geomcallback.history.records import Alert, ProbeRecord, Stage


@dataclass(frozen=True)
class StageDetectionResult:
    """The result of `detect_stages`.

    Attributes:
        stages: The stage at each step.
        alerts: The alerts, in order.
        guarded_loss: At each step, the value on which to select a checkpoint. Lower is better.
    """

    stages: list[Stage]
    alerts: list[Alert]
    guarded_loss: list[float]


def detect_stages(
    steps: ArrayLike,
    corr_dim: ArrayLike,
    perplexity: ArrayLike,
    repetition_accuracy: ArrayLike | None = None,
    *,
    recurrence_radius: ArrayLike | None = None,
    stride: ArrayLike | None = None,
    looping_share: ArrayLike | None = None,
    vocabulary: int | None = None,
) -> StageDetectionResult:
    """Label the stages of a run and find its alerts, as a live run would.

    Args:
        steps: The step of each probe, strictly increasing.
        corr_dim: The dimension, shaped [probes] or [probes, documents]. NaN means not measured.
        perplexity: The held-out perplexity of each probe.
        repetition_accuracy: The accuracy of in-context copying at each probe.
        recurrence_radius: The recurrence radius at each probe.
        stride: The stride, shaped like `corr_dim` or [probes]. Default: exact windows.
        looping_share: The fraction of generated continuations that loop at each probe.
        vocabulary: The vocabulary size. Without it, a first perplexity of 200 or more means an untrained model.

    Returns:
        The stage and the guarded loss at each step, and the alerts.

    Raises:
        ValueError: The steps do not increase, a shape does not match, or a value is out of range.
    """
    step_array = to_float_array(steps)
    if step_array.ndim != 1 or (np.diff(step_array) <= 0).any():
        raise ValueError(f"steps must be one strictly increasing sequence, got {step_array}")

    def to_column(name: str, values: ArrayLike | None, default: float = math.nan, ndim: int = 1) -> np.ndarray:
        array = np.full(len(step_array), default) if values is None else to_float_array(values)
        if not 1 <= array.ndim <= ndim or len(array) != len(step_array):
            raise ValueError(f"{name} has shape {list(array.shape)}, but there are {len(step_array)} steps")
        return array[:, None] if array.ndim < ndim else array

    dimensions, perplexities = to_column("corr_dim", corr_dim, ndim=2), to_column("perplexity", perplexity)
    strides = np.broadcast_to(to_column("stride", stride, 1, ndim=2), dimensions.shape)
    if (perplexities <= 0).any():
        raise ValueError(f"perplexity must be positive, got {np.nanmin(perplexities)}")
    if not (strides >= 1).all():
        raise ValueError(f"stride must be at least 1, got {strides.min()}")
    accuracies = to_column("repetition_accuracy", repetition_accuracy)
    columns = {
        "geom/perplexity": perplexities,
        "geom_companions/recurrence_radius": to_column("recurrence_radius", recurrence_radius),
        "geom_generation/looping_share": to_column("looping_share", looping_share),
    }
    detector, result = Detector(build_rules(None), vocabulary), StageDetectionResult([], [], [])
    for index, step in enumerate(step_array):
        known_dimensions = dimensions[index][np.isfinite(dimensions[index])]
        record = ProbeRecord(
            step=int(step),
            corr_dim=float(known_dimensions.mean()) if len(known_dimensions) else math.nan,
            perplexity=float(perplexities[index]),
            repetition_accuracy=float(accuracies[index]),
            document_dimensions=tuple(dimensions[index].tolist()),
            measured_documents=tuple(range(dimensions.shape[1])),
            strides=tuple(strides[index].tolist()),
            measures={tag: float(column[index]) for tag, column in columns.items()},
        )
        record, alerts = detector.observe_probe(record)
        result.stages.append(record.stage)
        result.alerts.extend(alerts)
        result.guarded_loss.append(record.guarded_loss)
    return result
