"""Everything that we use of the Trainer beyond its public interface. tests/integrations/test_huggingface.py covers it.

No hook is given the Trainer, the batches, the loss or the gradient norm. They are read from the Trainer's stack
frames, which leaves nothing to undo when training fails.
"""

import logging
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from geomcallback.integrations.compat import has_base_named

if TYPE_CHECKING:
    from transformers import Trainer


class StepLocals(NamedTuple):
    """The training loop's variables. `loss` is that of the last micro-batch, already divided by their number."""

    batches: list[object]
    loss: Tensor | None
    grad_norm: Tensor | float | None


def find_training_call() -> tuple["Trainer", str | None]:
    """Return the Trainer that is calling a hook, and the checkpoint that it resumes from."""
    frame = sys._getframe(1)
    while not has_base_named(frame.f_locals.get("self"), "Trainer"):
        if frame.f_back is None:
            raise RuntimeError("GeomCallback's hooks must be called by a transformers.Trainer")
        frame = frame.f_back
    checkpoint = frame.f_locals.get("resume_from_checkpoint")
    return frame.f_locals["self"], str(checkpoint) if checkpoint else None


def read_step_locals() -> StepLocals:
    """Return the variables of the training loop that is calling a hook. A subclass's own loop may have none."""
    frame = sys._getframe(1)
    while "tr_loss_step" not in frame.f_code.co_varnames:
        if frame.f_back is None:
            return StepLocals([], None, None)
        frame = frame.f_back
    variables: Mapping[str, object] = frame.f_locals
    return StepLocals(variables.get("batch_samples") or [], variables.get("tr_loss_step"), variables.get("grad_norm"))  # type: ignore[arg-type]


def get_run_directory(trainer: "Trainer") -> str:
    """Return the directory of the checkpoints, which each trial of a hyperparameter search has for itself."""
    return trainer._get_output_dir(getattr(trainer, "_trial", None))


def save_checkpoint(trainer: "Trainer") -> None:
    """Save at once. `control.should_save` would be overwritten under save_strategy="best"."""
    trainer._save_checkpoint(trainer.model_wrapped, getattr(trainer, "_trial", None))
    trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)


def customizes_evaluation_loader(trainer: "Trainer") -> bool:
    """Return whether a subclass decides which rows of the evaluation data set are used."""
    methods = (getattr(type(trainer), name) for name in ("get_eval_dataloader", "_get_eval_sampler"))
    return any(not method.__module__.startswith("transformers.") for method in methods)


def get_parallel_size(trainer: "Trainer", name: str) -> int:
    """Return "cp_size", "sp_size" or "tp_size". A model that was sharded on loading has its own."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    return getattr(config, name, None) or getattr(trainer.model, f"_{name}", None) or 1


def filter_ignored_state_warning(record: logging.LogRecord) -> bool:
    """Take our keys out of the warning that restore_callback_states_from_checkpoint gives for unknown ones.

    The Trainer expects a key to be a callback's class name, and would then replace that callback with a new one.
    """
    match = re.fullmatch(r"(Checkpoint included callbacks .* Ignoring\. )\((.*)\)", str(record.msg))
    if match is None or not any(
        has_base_named(x, "GeomCallback") for x in find_training_call()[0].callback_handler.callbacks
    ):
        return True
    names = [name for name in match[2].split(", ") if not re.fullmatch(r"geomcallback\d*", name)]
    record.msg = f"{match[1]}({', '.join(names)})"
    return bool(names)


logging.getLogger("transformers.trainer").addFilter(filter_ignored_state_warning)
