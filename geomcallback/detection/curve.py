"""The finite probes so far as arrays, with the noise that the run itself shows."""

import math
from dataclasses import dataclass

import numpy as np

from geomcallback.history.records import ProbeRecord

_MAX_PROBE_COUNT = 512  # older probes are thinned, so that an update costs the same in a run of any length
_NOISE_WINDOW = 40
_DEFAULT_NOISE = 0.15  # probe-to-probe jitter of a mean of four documents, until the run shows its own
MAD_TO_SIGMA = 1.4826
# An untrained model's perplexity is about its vocabulary's size. Without that size, assume bytes.
_MIN_UNTRAINED_PERPLEXITY = 200.0


@dataclass(frozen=True)
class DocumentSet:
    """The documents of one named set, or all documents if `name` is empty."""

    name: str = ""
    indices: slice = slice(None)

    def get_tag(self, group: str, metric: str) -> str:
        """Return this set's tag of a metric."""
        return "/".join(filter(None, (group, self.name, metric)))


class Curve:
    """Each array has one row a probe.

    Attributes:
        steps, loss, radius: The step, the held-out loss and the recurrence radius.
        dimensions, strides: One column a document. A document without a dimension is NaN.
        level: The mean dimension, corrected for the documents that are missing.
        noise: The standard deviation of one probe's level.
        is_from_scratch: Whether the first probe saw an untrained model.
    """

    def __init__(self, vocab_size: int | None, documents: DocumentSet = DocumentSet()) -> None:
        self._min_untrained_loss = math.log(vocab_size / 2 if vocab_size else _MIN_UNTRAINED_PERPLEXITY)
        self._documents = documents
        self.probes: list[ProbeRecord] = []

    def __len__(self) -> int:
        return len(self.probes)

    def add(self, probe: ProbeRecord) -> None:
        """Append a probe whose perplexity is finite."""
        self.probes.append(probe)
        if len(self.probes) > _MAX_PROBE_COUNT:
            del self.probes[1 : _MAX_PROBE_COUNT // 2 : 2]
        indices = self._documents.indices
        self.steps = np.array([probe.step for probe in self.probes])
        self.loss = np.log(self.get_series("geom", "perplexity"))
        self.radius = self.get_series("geom_companions", "recurrence_radius")
        self.strides = np.array([probe.strides[indices] for probe in self.probes])
        self.dimensions = np.array([probe.document_dimensions[indices] for probe in self.probes])
        self.is_from_scratch = bool(self.loss[0] >= self._min_untrained_loss)
        self.level = self.compute_level(np.isfinite(self.dimensions))
        self.noise = self._estimate_noise()

    def get_series(self, group: str, metric: str) -> np.ndarray:
        """Return one metric of every probe."""
        tag = self._documents.get_tag(group, metric)
        return np.array([probe.measures.get(tag, math.nan) for probe in self.probes])

    def compute_level(self, is_usable: np.ndarray) -> np.ndarray:
        """Return each probe's mean over the usable dimensions, less each document's own offset.

        The offsets are the least-squares fit of dimension = level + offset, so a change in the number of
        measured documents does not move the level.
        """
        mask = is_usable & np.isfinite(self.dimensions)
        values, weights = np.where(mask, self.dimensions, 0), mask / mask.sum(1, keepdims=True).clip(1)
        level = (values * weights).sum(1)
        if not mask.all():
            normal_matrix = np.diag(mask.sum(0)) - weights.T @ mask
            offsets = np.linalg.lstsq(normal_matrix, values.sum(0) - level @ mask, rcond=1e-9)[0]
            shifts = weights @ offsets
            level -= shifts - shifts[mask.any(1).argmax()]  # the first level keeps its value as documents are added
        return np.where(mask.any(1), level, np.nan)

    def compute_progress_since(self, step: float) -> float:
        """Return the fraction of the run's whole decrease in loss that came after `step`."""
        total = self.loss[0] - self.loss[-1]
        return float(np.interp(step, self.steps, self.loss) - self.loss[-1]) / total if total > 0 else 0.0

    def _estimate_noise(self) -> float:
        # Second differences remove any trend.
        second_differences = np.diff(self.level[np.isfinite(self.level)][-_NOISE_WINDOW:], 2)
        if len(second_differences) >= 12:
            return max(0.02, MAD_TO_SIGMA * float(np.median(np.abs(second_differences))) / math.sqrt(6))
        # Early probes are few and change fast. The part of a change that documents do not share is noise.
        changes = np.diff(self.dimensions[-_NOISE_WINDOW:], axis=0)
        changes = changes[np.isfinite(changes).all(1)]
        if changes.size >= 8 and changes.shape[1] > 1:
            spread = float(np.median(changes.std(1, ddof=1))) / math.sqrt(2 * changes.shape[1])
            return max(_DEFAULT_NOISE / 2, spread)
        return _DEFAULT_NOISE
