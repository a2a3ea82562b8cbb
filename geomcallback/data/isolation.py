"""Runs a user's data pipeline from a fixed state, and leaves its real state unchanged."""

import random
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

from geomcallback.data.compat import has_constant_generators

type _Accessor = tuple[Callable[[], Any], Callable[[Any], object]]  # the getter and the setter of one state

_GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_LEAF_TYPES = (str, bytes, int, float, np.ndarray, torch.Tensor, type, ModuleType, random.SystemRandom, type(None))
_MAX_OBJECT_COUNT = 20_000  # bounds the search for generators
_MAX_TRAVERSED_LENGTH = 32  # a longer container holds rows, unless its first item is a data set or a generator
_MAX_RESTORED_LENGTH = 2**16
_LIBRARIES = {"builtins", "collections", "typing", "torch", "datasets", "transformers", "pyarrow", "pandas"}
_EPOCH_ATTRIBUTES = ("epoch", "_epoch")


class IsolatedState:
    """A private version of the global generators, and of the generators and attributes that `roots` own.

    In the private version every generator has seed 0 and the epoch is 0. It persists between activations.
    """

    def __init__(self, *roots: object) -> None:
        objects = list(_iter_reachable_objects(roots))
        generators = [random, np.random, torch.default_generator]
        generators += torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        generators += [item for item in objects if isinstance(item, _GENERATOR_TYPES)]
        owners = [vars(item) for item in objects if _is_state_owner(item, roots)]
        containers = [
            value
            for attributes in owners
            for value in attributes.values()
            if isinstance(value, (list, dict, set, deque)) and len(value) <= _MAX_RESTORED_LENGTH
        ]
        self._accessors = [
            *map(_get_generator_accessor, generators),
            *map(_get_container_accessor, owners + containers),
        ]
        self._inactive_states = [get_state() for get_state, _ in self._accessors]
        with self.activate():
            for generator in generators:
                _seed_generator(generator)
            for attributes in owners:
                attributes.update({name: 0 for name in _EPOCH_ATTRIBUTES if type(attributes.get(name)) is int})

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Run the block with the private state, then restore the real state."""
        self._swap_states()
        try:
            yield
        finally:
            self._swap_states()

    def iterate[T](self, items: Iterator[T]) -> Iterator[T]:
        """Yield `items`. The private state is active only while an item is computed."""
        while True:
            with self.activate():
                batch = list(islice(items, 1))
            if not batch:
                return
            yield batch[0]

    def _swap_states(self) -> None:
        active_states = [get_state() for get_state, _ in self._accessors]
        for (_, set_state), state in zip(self._accessors, self._inactive_states, strict=True):
            set_state(state)
        self._inactive_states = active_states


def _is_state_owner(item: object, roots: tuple[object, ...]) -> bool:
    """Return whether `item` is part of the pipeline. Other reachable objects may belong to other threads."""
    if not isinstance(getattr(item, "__dict__", None), dict) or isinstance(item, Mapping):
        return False
    return isinstance(item, (Dataset, Sampler)) or hasattr(type(item), "__getitem__") or any(item is r for r in roots)


def _iter_reachable_objects(roots: tuple[object, ...]) -> Iterator[object]:
    queue = deque(roots)
    visited: dict[int, object] = {}  # keeps each object alive, so that no id is reused
    while queue and len(visited) < _MAX_OBJECT_COUNT:
        item = queue.popleft()
        if not issubclass(type(item), (*_LEAF_TYPES, *weakref.ProxyTypes)) and id(item) not in visited:
            visited[id(item)] = item
            yield item
            queue.extend(_get_references(item))


def _get_references(item: object) -> Iterable[object]:
    if isinstance(item, (list, tuple, dict)):
        values = item.values() if isinstance(item, dict) else item
        is_short = len(item) <= _MAX_TRAVERSED_LENGTH
        return values if is_short or isinstance(next(iter(values)), (Dataset, *_GENERATOR_TYPES)) else ()
    if isinstance(item, MethodType):
        return item.__self__, item.__func__
    if isinstance(item, partial):
        return item.func, item.args, item.keywords
    if isinstance(item, FunctionType):
        referenced_globals = (item.__globals__.get(name) for name in item.__code__.co_names)
        cells = (cell for cell in item.__closure__ or () if cell != CellType())  # an empty cell has no contents
        return [
            *(value for value in referenced_globals if isinstance(value, (*_GENERATOR_TYPES, FunctionType))),
            *(cell.cell_contents for cell in cells),
            item.__defaults__,
        ]
    attributes = list(getattr(item, "__dict__", {}).values())
    slots = (slot for cls in type(item).__mro__ if "__slots__" in vars(cls) for slot in vars(cls).values())
    attributes += (getattr(item, slot.__name__, None) for slot in slots if isinstance(slot, MemberDescriptorType))
    if has_constant_generators(item):
        return [value for value in attributes if not isinstance(value, _GENERATOR_TYPES)]
    if any(hasattr(type(item), name) for name in ("__getitem__", "__iter__", "__call__")):
        # A method can use a generator of its class, its module or its enclosing function.
        user_classes = (cls for cls in type(item).__mro__ if cls.__module__.partition(".")[0] not in _LIBRARIES)
        attributes += (value for cls in user_classes for value in vars(cls).values())
    return attributes


def _get_generator_accessor(generator: Any) -> _Accessor:
    if isinstance(generator, np.random.Generator):
        return partial(getattr, generator.bit_generator, "state"), partial(setattr, generator.bit_generator, "state")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    options = {} if isinstance(generator, torch.Generator) else {"legacy": False}
    return partial(generator.get_state, **options), generator.set_state


def _seed_generator(generator: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(0).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(0)
    else:
        with suppress(TypeError):  # a RandomState can only be seeded if it uses MT19937
            generator.seed(0)


def _get_container_accessor(container: Any) -> _Accessor:
    def set_items(items: Any) -> None:
        # Another thread may be reading rows, so a list or a dict is never emptied in between.
        if isinstance(container, list):
            container[:] = items
        elif isinstance(container, dict):
            for key in container.keys() - items.keys():
                del container[key]
            for key, value in items.items():
                container[key] = value
        else:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(items)

    return partial(dict if isinstance(container, dict) else list, container), set_items
