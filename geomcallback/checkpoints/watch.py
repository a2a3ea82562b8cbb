"""Measures the checkpoints of a run while another process writes them."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from geomcallback.checkpoints.discovery import Checkpoint, DirectoryScanner
from geomcallback.checkpoints.evaluator import CheckpointEvaluator

logger = logging.getLogger("geomcallback")

MAX_SETTLE_SECONDS = 2.0
MAX_ATTEMPT_COUNT = 3
MAX_DELAY_SECONDS = 60.0


@dataclass
class _Observation:
    """The state of one version of a checkpoint's files. Any write makes a new version."""

    first_seen_time: float
    attempt_count: int = 0


def watch_checkpoints(
    scanner: DirectoryScanner, evaluator: CheckpointEvaluator, poll_interval: float, idle_timeout: float | None
) -> Iterator[Checkpoint]:
    """Measure checkpoints in step order as they become complete, and yield each.

    A checkpoint is loaded once its files have stopped changing, and is measured only if they are still unchanged
    after loading. One that fails is tried again. A history takes no earlier step, so until then it delays a later
    checkpoint, by at most `MAX_DELAY_SECONDS`.

    Args:
        scanner: Lists the checkpoints.
        evaluator: Measures them.
        poll_interval: The seconds between scans.
        idle_timeout: Return after this many seconds with no change and no measurement. None: never.

    Raises:
        ValueError: An option is wrong, or the model or the texts cannot be measured at all.
    """
    settle_time, timeout = min(poll_interval, MAX_SETTLE_SECONDS), math.inf if idle_timeout is None else idle_timeout
    observations: dict[Checkpoint, _Observation] = {}
    last_activity_time = time.monotonic()
    while True:
        checkpoints, scan_time = scanner.scan(), time.monotonic()
        if not observations.keys() >= set(checkpoints):
            last_activity_time = scan_time
        observations = {item: observations.get(item) or _Observation(scan_time) for item in checkpoints}
        is_idle, is_settling, has_measured = scan_time - last_activity_time >= timeout, False, False
        ages = [scan_time - observations[item].first_seen_time for item in checkpoints]
        for index, checkpoint in enumerate(checkpoints):
            observation = observations[checkpoint]
            if not evaluator.is_pending(checkpoint):
                continue
            if ages[index] < settle_time:
                is_settling = True
            elif observation.attempt_count < MAX_ATTEMPT_COUNT:
                observation.attempt_count += 1
                problem = evaluator.evaluate(checkpoint, checkpoints, None)
                if problem is None:
                    has_measured = True
                    yield checkpoint
                    continue
                if observation.attempt_count == 1:
                    logger.warning("cannot measure %s, and will try again: %s", checkpoint.name, problem)
            is_last_scan = is_idle and not is_settling
            if not is_last_scan and max(ages[index + 1 :], default=0) < MAX_DELAY_SECONDS:
                break
        if has_measured:
            last_activity_time = time.monotonic()
        elif is_settling:
            time.sleep(settle_time)
        elif is_idle:
            break
        else:
            time.sleep(max(0, min(poll_interval, last_activity_time + timeout - time.monotonic())))
    if not checkpoints:
        logger.warning("%s", scanner.explain_empty_result())
