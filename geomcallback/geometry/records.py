"""Geometry results that the history stores. Imports no PyTorch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CorrelationIntegral:
    """The fraction of pairs (`shares`) within each of `radii`, and the fitted range of radii, for a log-log plot."""

    radii: tuple[float, ...]
    shares: tuple[float, ...]
    fit_from: float
    fit_to: float


@dataclass(frozen=True)
class Excerpt:
    """The state at `position` has read `before` and predicts the start of `after`."""

    position: int
    before: str
    after: str


@dataclass(frozen=True)
class Recurrence:
    """Two positions whose states are `distance` apart."""

    first: Excerpt
    second: Excerpt
    distance: float
