"""The interface of a trainer integration, and what all of them share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import ClassVar

import torch
from torch import Tensor, nn

from geomcallback.distributed import DistributedContext
from geomcallback.integrations.compat import has_base_named
from geomcallback.integrations.session import CallbackSession
from geomcallback.models.language_model import LanguageModel, inspect_model
from geomcallback.monitoring.context import StepResult, TrainerContext
from geomcallback.monitoring.factory import build_monitor
from geomcallback.monitoring.monitor import Monitor


class Integration(ABC):
    """Translates one trainer's hooks into calls on the monitor.

    `GeomCallback` forwards to every method of a subclass that is named `setup` or starts with `on_`.

    Attributes:
        callback_bases: "MODULE:CLASS" of the trainer's callback base classes.
        monitor: None outside training.
    """

    callback_bases: ClassVar[tuple[str, ...]] = ()

    def __init__(self, callback: object, session: CallbackSession) -> None:
        self.callback, self.session = callback, session
        self.monitor: Monitor | None = None
        self._model: LanguageModel | None = None
        self._instance_suffix = ""

    @staticmethod
    @abstractmethod
    def accepts(first_argument: object) -> bool:
        """Return whether a hook with this first argument comes from this integration's trainer."""

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint."""
        return "geomcallback" + self._instance_suffix

    @property
    def key_prefix(self) -> str:
        """What replaces "geom" in this callback's tags, for metrics and loggers."""
        return "geom" + self._instance_suffix

    def identify_instance(self, callbacks: Iterable[object]) -> None:
        """Number this callback by its order among the trainer's `GeomCallback`s."""
        instances = [id(other) for other in callbacks if has_base_named(other, "GeomCallback")]
        index = instances.index(id(self.callback))
        self._instance_suffix = str(index + 1) if index else ""

    def start(self, module: nn.Module, context: TrainerContext, step: int = 0) -> Monitor:
        """Build the monitor, which continues from `session.state`. Every mistake raises here."""
        config = self.session.config
        self._model = inspect_model(module, DistributedContext.from_default_group(), config.forward)
        self.monitor = build_monitor(self._model, config, context, self.session.state, step)
        self.session.run_history = self.monitor.run_history
        return self.monitor

    def measure(self, step: int, force_probe: bool = False, skip_probe: bool = False) -> StepResult:
        """Measure whatever is due after `step` optimizer steps."""
        if self.monitor is None or self._model is None:
            return StepResult()
        return self.monitor.step(self._model, step, force_probe, skip_probe)

    def finish(self) -> None:
        """Close the monitor, keep its state, and release the model."""
        if self.monitor is not None:
            self.monitor.close()
            self.session.state = deepcopy(self.monitor.state_dict())
        self.monitor = self._model = None

    def owns_metric_key(self, key: object) -> bool:
        """Return whether `key`, which a trainer selects or stops on, is one of this callback's."""
        return isinstance(key, str) and key.startswith((f"{self.key_prefix}/", f"{self.key_prefix}_"))

    def get_metric(self, key: str) -> float:
        """Return the latest value of `key`. A missing one must not end the run, or be selected as the best."""
        tag, run_history = "geom" + key.removeprefix(self.key_prefix), self.session.run_history
        records = (
            (run_history.health_checks if tag.startswith("geom_health/") else run_history.history)
            if run_history
            else []
        )
        default = math.inf if tag == "geom_select/guarded_loss" else math.nan
        return records[-1].scalars.get(tag, default) if records else default


def find_token_ids(batch: object) -> Tensor | None:
    """Return the [rows, length] token ids of a training batch, however it is packed."""
    if isinstance(batch, Mapping):
        ids = batch.get("input_ids")
        batch = ids if isinstance(ids, Tensor) else list(batch.values())
    if isinstance(batch, Tensor):
        return batch if batch.ndim == 2 and not batch.is_floating_point() else None
    if isinstance(batch, (list, tuple)):
        return next((ids for ids in map(find_token_ids, batch) if ids is not None), None)
    return None


def get_weight_dtype(module: nn.Module) -> torch.dtype:
    """Return the dtype of the last floating-point weight of `module`, which is usually the head's."""
    return [torch.float32, *(weight.dtype for weight in module.parameters() if weight.is_floating_point())][-1]
