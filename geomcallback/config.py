"""The options of every interface, each with its default and its validation. Imports no PyTorch."""

import codecs
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from types import EllipsisType
from typing import TYPE_CHECKING, Literal, get_args

from geomcallback.errors import TextError

if TYPE_CHECKING:
    from torch import Tensor, nn

    from geomcallback.history.records import Alert

MIN_DOCUMENT_LENGTH = 32
MAX_STATE_COUNT = 2**20
MIN_CONTINUATION_LENGTH = 64
AlertAction = Literal["warn", "checkpoint", "stop"]
type ForwardFunction = Callable[["nn.Module", "Tensor"], "Tensor"]


def validate_integer(
    name: str, value: object, minimum: int, maximum: int | None = None, also: str | int | EllipsisType | None = ...
) -> None:
    """Raise ValueError unless `value` is an integer in [`minimum`, `maximum`], or equals `also`."""
    if type(value) is type(also) and value == also:
        return
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_integer and minimum <= value <= (maximum or value)):  # type: ignore[operator]
        expected = f"from {minimum} to {maximum:,}" if maximum else f"of at least {minimum}"
        alternative = "" if also in (..., None) else f" or {also!r}"
        raise ValueError(f"{name} must be an integer {expected}{alternative}, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class ProbeConfig:
    """The options that `measure`, the callback and the command line share. `GeomCallback` describes each."""

    documents: int | None = None
    tokens: int | None = None
    context: int | None = None
    stride: int | str = "auto"
    field: str | None = None
    encoding: str = "utf-8"
    token_dtype: str | None = None
    generate: int = 0
    temperature: float = 0.7
    forward: ForwardFunction | str | None = None

    def __post_init__(self) -> None:
        validate_integer("documents", self.documents, 1, also=None)
        validate_integer("tokens", self.tokens, MIN_DOCUMENT_LENGTH, MAX_STATE_COUNT, also=None)
        validate_integer("context", self.context, 1, also=None)
        validate_integer("stride", self.stride, 1, also="auto")
        validate_integer("generate", self.generate, MIN_CONTINUATION_LENGTH, also=0)
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < 100):
            raise ValueError(f"temperature must be a number from 0 (greedy) to 100, got {self.temperature!r}")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(f"encoding must be the name of a Python codec, got {self.encoding!r}") from None
        if not (self.forward is None or callable(self.forward) or isinstance(self.forward, str)):
            raise ValueError(f"forward must be a function or 'MODULE:FUNCTION', got {self.forward!r}")
        if self.context is not None:
            self.validate_stride(self.context)

    def validate_stride(self, context_length: int) -> None:
        """Raise ValueError if windows of `context_length` tokens would overlap by less than half."""
        if self.stride != "auto" and int(self.stride) > max(1, context_length // 2):
            raise ValueError(
                f"stride must be at most half the context of {context_length}, got {self.stride}: "
                "windows with less overlap give wrong dimensions"
            )


@dataclass(frozen=True, kw_only=True)
class MonitorConfig(ProbeConfig):
    """The options of `GeomCallback`, `GeomMonitor`, `sweep` and `watch`."""

    texts: object = None
    tokenizer: object = None
    every: int | str = "auto"
    max_overhead: float = 0.01
    on_alert: "AlertAction | Callable[[Alert], object]" = "warn"
    log_text: bool = False
    protocol: str | os.PathLike[str] | None = None
    report_to: str | list[str] | None = None
    alerts: Mapping[str, float | bool] | None = None
    health_checks: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer("every", self.every, 1, also="auto")
        if not (isinstance(self.max_overhead, Real) and 0 < self.max_overhead <= 1):
            raise ValueError(f"max_overhead must be a fraction above 0 and at most 1, got {self.max_overhead!r}")
        if not callable(self.on_alert) and self.on_alert not in get_args(AlertAction):
            raise ValueError(f"on_alert must be a callable or one of {get_args(AlertAction)}, got {self.on_alert!r}")
        for name in ("log_text", "health_checks"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, got {getattr(self, name)!r}")
        if not (self.protocol is None or isinstance(self.protocol, (str, os.PathLike))):
            raise ValueError(f"protocol must be 'standard', 'small' or a run's directory, got {self.protocol!r}")

    @property
    def tracker_names(self) -> tuple[str, ...]:
        """The names in `report_to`."""
        return (self.report_to,) if isinstance(self.report_to, str) else tuple(self.report_to or ())


def get_named_sets(texts: object) -> dict[str, object]:
    """Return `texts` by set name. Texts that are not a mapping form one set, whose name is empty."""
    if not isinstance(texts, Mapping):
        return {"": texts}
    if not texts or not all(isinstance(name, str) and name for name in texts):
        raise TextError("a dict of texts needs at least one set, and a non-empty string as each name")
    return dict(texts)
