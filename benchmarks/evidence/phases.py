"""The phases of a dense curve in hindsight, to compare live labels with."""

import numpy as np

SMOOTHING_SCALE = 0.2  # of a Gaussian kernel in the logarithm of the step
MIN_CHANGE = 0.3
SKIPPED_PROBE_COUNT = 3  # after each turn


def find_turns(steps, levels):
    """Return the steps at which the first drop, the largest rise and the fall after it begin. Any may be infinity."""
    is_known = np.isfinite(levels)
    steps, levels = np.asarray(steps)[is_known], np.asarray(levels)[is_known]
    weights = np.exp(-0.5 * ((np.log1p(steps)[:, None] - np.log1p(steps)) / SMOOTHING_SCALE) ** 2)
    smoothed = weights @ levels / weights.sum(1)
    rises = smoothed - np.minimum.accumulate(smoothed)
    peak = int(rises.argmax())
    trough = int(smoothed[: peak + 1].argmin()) if rises[peak] >= MIN_CHANGE else len(steps) - 1
    drops = np.flatnonzero((np.maximum.accumulate(smoothed) - smoothed)[: trough + 1] >= MIN_CHANGE)
    drop_step = steps[drops[0] - 1] if len(drops) else np.inf
    if rises[peak] < MIN_CHANGE:
        return drop_step, np.inf, np.inf
    return drop_step, steps[trough], steps[peak] if smoothed[peak] - smoothed[peak:].min() >= MIN_CHANGE else np.inf


def compare_stages(turns, steps, stages):
    """Return whether each label agrees with its phase, without the probes that follow a turn."""
    falling = {"local"} if np.isfinite(turns[1]) else {"local", "compression"}  # with no rise, nothing separates them
    expected = [{"undetermined", "local"}, falling, {"long_range"}, {"compression"}]
    agreements, previous_phase, age = [], 0, SKIPPED_PROBE_COUNT
    for step, stage in zip(steps, stages, strict=True):
        phase = max((index + 1 for index, turn in enumerate(turns) if step > turn), default=0)
        previous_phase, age = phase, age + 1 if phase == previous_phase else 0
        if age >= SKIPPED_PROBE_COUNT:
            agreements.append(stage in expected[phase])
    return agreements
