"""Makes one class a callback of every trainer, without importing any. tests/integrations/test_trainers.py covers it."""

import sys
from collections.abc import Callable, Iterable


def has_base_named(instance: object, *class_names: str) -> bool:
    """Like `isinstance`, for classes whose module may not be imported, or that exist in two namespaces."""
    return any(base.__name__ in class_names for base in type(instance).__mro__)


class LateTrainerHooks:
    """Stands in for the callback base class of a trainer that is imported after the callback is created."""

    _legacy_state_key = None  # Lightning reads it when it restores callbacks

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("on_") or name in ("setup", "teardown", "load_state_dict"):
            return _ignore_hook
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def state_dict(self) -> dict[str, object]:
        """Return nothing for Lightning to store: the state has a key that does not depend on this instance."""
        return {}


def register_callback_bases(callback_class: type, base_names: Iterable[str]) -> None:
    """Make `callback_class` a subclass of each "MODULE:CLASS" that is imported, as LightningCLI requires."""
    names = (name.partition(":") for name in base_names)
    loaded = (getattr(sys.modules.get(module_name), class_name, None) for module_name, _, class_name in names)
    bases = (LateTrainerHooks, *filter(None, loaded))
    if callback_class.__bases__ != bases:
        callback_class.__bases__ = bases


def _ignore_hook(*args: object, **kwargs: object) -> None:
    pass
