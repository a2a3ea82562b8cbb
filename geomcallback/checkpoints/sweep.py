"""Measures the checkpoints that a run has now."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from geomcallback.checkpoints.base import LoadOptions
from geomcallback.checkpoints.discovery import Checkpoint, DirectoryScanner, list_hub_checkpoints
from geomcallback.checkpoints.evaluator import CheckpointEvaluator
from geomcallback.checkpoints.huggingface import is_local_path

logger = logging.getLogger("geomcallback")


def find_checkpoints(
    run: str, options: LoadOptions, loader_name: str | None, pattern: str | None, revisions: str | None
) -> list[Checkpoint]:
    """Return the checkpoints of a directory or a hub model, in step order. Raises ValueError if there are none."""
    if Path(run).is_dir():
        scanner = DirectoryScanner(Path(run), options, loader_name, pattern)
        if checkpoints := scanner.scan():
            return checkpoints
        raise ValueError(scanner.explain_empty_result())
    if is_local_path(run) or loader_name or options.module:
        raise ValueError(f"{run} is not a run's directory")
    if checkpoints := list_hub_checkpoints(run, options, revisions, pattern):
        return checkpoints
    raise ValueError(f"found no checkpoints in {run}: expected branches with names such as step1000")


def sweep_checkpoints(
    checkpoints: Sequence[Checkpoint], evaluator: CheckpointEvaluator, report_progress: Callable[[int, int], None]
) -> None:
    """Measure each pending checkpoint, and skip one that fails. Raises ValueError if no history has a result."""
    last_steps = {checkpoint.stage: checkpoint.step for checkpoint in checkpoints}
    for count, checkpoint in enumerate(checkpoints, 1):
        if evaluator.is_pending(checkpoint) and (
            problem := evaluator.evaluate(checkpoint, checkpoints, last_steps[checkpoint.stage] or None)
        ):
            logger.warning("skipped %s: %s", checkpoint.name, problem)
        report_progress(count, len(checkpoints))
    if not any(history.history for history in evaluator.histories.values()):
        raise ValueError(f"none of the {len(checkpoints)} checkpoints could be measured")
