"""Notices when users' own hooks swap other weights in for validation, as hand-written averaging does."""

import logging
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from geomcallback.distributed import DistributedContext
from geomcallback.integrations.compat import has_base_named
from geomcallback.integrations.lightning import compat
from geomcallback.integrations.weights import has_evaluation_weights
from geomcallback.models.parallelism import is_sharded

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

logger = logging.getLogger("geomcallback")
_SWAPPING_HOOKS = ("on_validation_start", "on_validation_epoch_start", "on_validation_model_eval")
_SAMPLE_SIZE = 64  # elements of each weight


class WeightSwapDetector:
    """Compares the weights before each validation with those during it.

    Attributes:
        is_possible: Whether some hook could swap weights in a way that we cannot repeat.
        is_confirmed: Whether one did. From then on, the evaluated weights exist only during validation.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self._module, callbacks = trainer.lightning_module, compat.list_callbacks(trainer)
        is_known = any(map(compat.is_weight_averaging, callbacks)) or any(
            map(has_evaluation_weights, trainer.optimizers)
        )
        owners = [owner for owner in (self._module, *callbacks) if not has_base_named(owner, "GeomCallback")]
        hooks = [
            getattr(type(owner), name) for owner in owners for name in _SWAPPING_HOOKS if hasattr(type(owner), name)
        ]
        has_own_hooks = any(not hook.__module__.startswith(("lightning.", "pytorch_lightning.")) for hook in hooks)
        self.is_possible = has_own_hooks and not is_known and not is_sharded(self._module)
        self.is_confirmed = False
        self._training_sample: Tensor | None = None

    def note_training_weights(self) -> None:
        """Call this at the end of the last training batch before a validation."""
        self._training_sample = _sample_weights(self._module)

    def check_validation_weights(self) -> None:
        """Call this at the first validation batch, on every rank."""
        sample, self._training_sample = self._training_sample, None
        if sample is not None and not self.is_confirmed:
            is_swapped = not torch.equal(sample, _sample_weights(self._module))
            self.is_confirmed = any(DistributedContext.from_default_group().gather(lambda: is_swapped))
            if self.is_confirmed:
                logger.warning("validation uses other weights than training, so probes run during validation only")


def _sample_weights(module: nn.Module) -> Tensor:
    samples = [
        weight.detach().flatten()[:_SAMPLE_SIZE].float() for weight in module.parameters() if weight.requires_grad
    ]
    return torch.cat(samples).nan_to_num()
