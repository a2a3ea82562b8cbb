"""Everything that we use of Lightning beyond its public interface. tests/integrations/test_lightning.py covers it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from geomcallback.integrations.compat import has_base_named

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer


def list_callbacks(trainer: "Trainer") -> list["Callback"]:
    """Return the trainer's callbacks, which its class does not declare."""
    return trainer.callbacks  # type: ignore[attr-defined]


def run_after_weight_averaging(trainer: "Trainer") -> None:
    """Move every GeomCallback behind the callbacks that average weights, so that it sees each step's average."""
    callbacks = list_callbacks(trainer)
    end = max((index + 1 for index, other in enumerate(callbacks) if is_weight_averaging(other)), default=0)
    reordered = sorted(callbacks[:end], key=lambda other: has_base_named(other, "GeomCallback"))
    trainer.callbacks = reordered + callbacks[end:]  # type: ignore[attr-defined]


def is_weight_averaging(callback: object) -> bool:
    """Return whether `callback` is Lightning's WeightAveraging, which validates and saves an average."""
    return has_base_named(callback, "WeightAveraging")


@contextmanager
def use_averaged_weights(trainer: "Trainer") -> Iterator[None]:
    """Swap the averaged weights in and back out, as validation does. The swap is exact."""
    with ExitStack() as restore:
        for callback in filter(is_weight_averaging, list_callbacks(trainer)):
            swap_models = callback._swap_models  # type: ignore[attr-defined]
            swap_models(trainer.lightning_module)
            restore.callback(swap_models, trainer.lightning_module)
        yield


def get_logged_step_count(trainer: "Trainer") -> int:
    """Return the counter on which Lightning logs the loss. Unlike `global_step`, it counts no optimizer twice."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def will_validate(trainer: "Trainer") -> bool:
    """In `on_train_batch_end`, return whether validation follows this batch."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)


def load_validation_loaders(trainer: "Trainer") -> object:
    """Return the validation loaders. Lightning requests them only in the first epoch that validates."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.dataloader() if source.is_defined() else None


def get_checkpoint_step_interval(callback: object) -> int:
    """Return a ModelCheckpoint's `every_n_train_steps`, or 0."""
    return getattr(callback, "_every_n_train_steps", 0) or 0


def is_worker_process(trainer: "Trainer") -> bool:
    """Return whether the trainer spawned or forked this process, and returns to the parent afterwards."""
    return has_base_named(trainer.strategy.launcher, "_MultiProcessingLauncher")


class CheckpointObserver:
    """Replaces `trainer.save_checkpoint` until `remove` is called, since no hook is given a checkpoint's path.

    Args:
        trainer: The trainer to patch.
        before_save: Called with each path.
    """

    def __init__(self, trainer: "Trainer", before_save: Callable[[str], None]) -> None:
        self._trainer, self._is_active = trainer, True
        self._save_checkpoint, self._before_save = trainer.save_checkpoint, before_save
        self._replaced_attribute = vars(trainer).get("save_checkpoint")
        vars(trainer)["save_checkpoint"] = self

    def __call__(self, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if self._is_active:
            self._before_save(os.fspath(filepath))
        self._save_checkpoint(filepath, *args, **kwargs)  # type: ignore[arg-type]

    def remove(self) -> None:
        """Undo the patch. Observers of several callbacks may be removed in any order."""
        self._is_active, attributes = False, vars(self._trainer)
        while isinstance(observer := attributes.get("save_checkpoint"), CheckpointObserver) and not observer._is_active:
            del attributes["save_checkpoint"]
            if observer._replaced_attribute is not None:
                attributes["save_checkpoint"] = observer._replaced_attribute
