"""Sequences of steps."""

MIN_PROBE_COUNT = 10


def build_log_linear_steps(probe_count: int, total_steps: int) -> list[int]:
    """Return at most `probe_count` steps from 0 to `total_steps`: doubling at first, then evenly spaced."""
    for doubling_count in range(probe_count // 2, -1, -1):
        interval = max(1, total_steps / (probe_count - 1 - doubling_count))
        if 2**doubling_count <= interval:
            break
    early = [interval / 2**power for power in range(1, doubling_count + 1)]
    even = [interval * index for index in range(probe_count - doubling_count)]
    return sorted({min(round(step), total_steps) for step in early + even})


def get_next_multiple(step: int, interval: int) -> int:
    """Return the first multiple of `interval` after `step`."""
    return (step // interval + 1) * interval


def snap_to_checkpoint(step: int, tolerance: float, checkpoint_interval: int | None) -> int:
    """Return the checkpoint step nearest to `step` if it is within `tolerance`, and otherwise `step`."""
    if not checkpoint_interval:
        return step
    nearest = max(1, round(step / checkpoint_interval)) * checkpoint_interval
    return nearest if abs(nearest - step) <= tolerance else step
