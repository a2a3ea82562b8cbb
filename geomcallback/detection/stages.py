"""The stage classifier, which follows the turns of the smoothed dimension."""

import math

import numpy as np

from geomcallback.detection.curve import Curve
from geomcallback.history.records import Stage

_MIN_CHANGE = 0.4  # of the smoothed dimension, that begins a stage
_MIN_CHANGE_SIGMAS = 1.75  # at each end of that change
_REPEATED_RISE_MARGIN = 0.5  # added to it for a rise after compression
_PLATEAU_ALLOWANCE, _MIN_PLATEAU_PROBE_COUNT = 0.25, 8  # subtracted from it, that many probes after a rise's peak
_SMOOTHING_SCALE = 0.25  # in the logarithm of the step, so that distant probes are not averaged
_MAX_SMOOTHED_PROBE_COUNT = 8
_MIN_LOCAL_LEARNING = 0.25  # the fraction of an untrained model's loss that token and pair counts remove
_MAX_RADIUS_RATIO = 0.8  # to the previous probe's, while the states are still drawing together
_MAX_SETTLED_PROGRESS = 0.12  # the fraction of the decrease in loss that lies in the second half of the steps


class StageClassifier:
    """Call `update` or `suspend` after each probe is added to `curve`.

    Attributes:
        first_stage_end_step: Infinity while an untrained model is still learning token and pair counts.
        has_compressed: Whether the run has reached compression.
    """

    def __init__(self, curve: Curve) -> None:
        self.curve = curve
        self.first_stage_end_step: float = math.inf
        self.has_compressed = False
        self._stage = Stage.UNDETERMINED
        self._lowest, self._highest = math.inf, -math.inf
        self._is_peak_early, self._is_past_peak = True, False
        self._probe_count_since_peak = 0
        self._first_index = 0  # of the probes since the last fault

    def suspend(self) -> Stage:
        """Return the stage of a probe during a sudden fault, and keep that probe out of later comparisons."""
        self._lowest, self._highest, self._first_index = math.inf, -math.inf, len(self.curve)
        return Stage.UNDETERMINED

    def update(self) -> Stage:
        """Return the stage of the latest probe."""
        curve = self.curve
        step, is_early = int(curve.steps[-1]), self._is_early()
        is_settled = not is_early and curve.compute_progress_since(step / 2) < _MAX_SETTLED_PROGRESS
        if is_settled or not curve.is_from_scratch:
            self.first_stage_end_step = min(self.first_stage_end_step, step)
        if math.isnan(curve.level[-1]):
            return self._get_label()
        level, noise = self._smooth()
        # Each extreme is taken at the near end of its error bar, or an outlier would count as a turn.
        margin = max(_MIN_CHANGE / 2, _MIN_CHANGE_SIGMAS * noise)
        self._lowest = min(self._lowest, level + margin)
        self._probe_count_since_peak += 1
        if level - margin > self._highest:
            self._highest, self._is_peak_early = level - margin, is_early
            self._probe_count_since_peak, self._is_past_peak = 0, False
        elif self._probe_count_since_peak > _MIN_PLATEAU_PROBE_COUNT and not self._is_peak_early:
            self._is_past_peak |= self._highest > level + margin - _PLATEAU_ALLOWANCE
        min_rise = _REPEATED_RISE_MARGIN if self._stage == Stage.COMPRESSION else 0
        if self._stage != Stage.LONG_RANGE and level - margin - self._lowest > min_rise:
            # Small models show a bump before the first dip. Fine-tuning has no second stage.
            if curve.is_from_scratch and not (is_early and self._stage == Stage.UNDETERMINED):
                self._enter(Stage.LONG_RANGE, level, margin, is_early)
        elif self._highest > level + margin:
            follows_rise = self._stage == Stage.LONG_RANGE and not self._is_peak_early
            is_local = step <= self.first_stage_end_step and curve.is_from_scratch and not follows_rise
            stage = Stage.LOCAL if is_local and not self.has_compressed else Stage.COMPRESSION
            self._enter(stage, level, margin, is_early)
        return self._get_label()

    def _get_label(self) -> Stage:
        """A slight fall from a plateau is labelled as compression, but only until the curve makes a new peak."""
        return Stage.COMPRESSION if self._stage == Stage.LONG_RANGE and self._is_past_peak else self._stage

    def _enter(self, stage: Stage, level: float, margin: float, is_early: bool) -> None:
        if stage != self._stage:
            self._lowest, self._probe_count_since_peak, self._is_past_peak = level + margin, 0, False
        self._stage, self._highest, self._is_peak_early = stage, level - margin, is_early
        self.has_compressed |= stage == Stage.COMPRESSION
        if stage != Stage.LOCAL and not is_early:
            self.first_stage_end_step = min(self.first_stage_end_step, int(self.curve.steps[-1]))

    def _is_early(self) -> bool:
        """Whether the model is still learning token and pair counts."""
        curve = self.curve
        if math.isfinite(self.first_stage_end_step) or not curve.is_from_scratch:
            return False
        is_contracting = len(curve) > 1 and curve.radius[-1] < _MAX_RADIUS_RATIO * curve.radius[-2]
        return bool(is_contracting or curve.loss[-1] > (1 - _MIN_LOCAL_LEARNING) * curve.loss[0])

    def _smooth(self) -> tuple[float, float]:
        """The weighted mean of the recent levels, and its standard deviation."""
        curve = self.curve
        recent = slice(max(min(self._first_index, len(curve) - 1), len(curve) - _MAX_SMOOTHED_PROBE_COUNT), None)
        levels, ages = curve.level[recent], np.log1p(curve.steps[-1]) - np.log1p(curve.steps[recent])
        weights = np.exp(-ages / _SMOOTHING_SCALE) * np.isfinite(levels)
        weights /= weights.sum()
        return float(weights @ np.nan_to_num(levels)), curve.noise * float(np.linalg.norm(weights))
