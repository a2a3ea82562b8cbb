"""The declaration of a metric."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from geomcallback.probe.results import Measurement
    from geomcallback.probe.trajectory import Trajectory


def compute_mean(values: Iterable[float]) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan


@dataclass(frozen=True, kw_only=True)
class MetricSpec:
    """A logged scalar. With neither `compute` nor `read`, it only describes a value that the monitor logs.

    Attributes:
        name: The last part of the tag.
        group: The first part of the tag.
        meaning: One line on what the value is.
        healthy: One line on how it behaves in a healthy run.
        is_primary: Whether summaries show it first.
        is_per_set: Whether each named set of texts logs it too.
        compute: Returns one document's value, which is stored in `DocumentResult.metrics[name]`.
        reduce: Combines the documents' values into `Measurement.metrics[name]`.
        read: Returns a value that is already in a measurement. Takes the place of `compute` and `reduce`.
    """

    name: str
    group: str = "geom"
    meaning: str
    healthy: str
    is_primary: bool = False
    is_per_set: bool = True
    compute: "Callable[[Trajectory], float] | None" = None
    reduce: Callable[[Iterable[float]], float] = compute_mean
    read: "Callable[[Measurement], float] | None" = None

    @property
    def tag(self) -> str:
        """The tag of the value over all documents."""
        return self.format_tag()

    def format_tag(self, set_name: str = "") -> str:
        """Return the tag of the value for the set `set_name`, or for all documents if it is empty."""
        return "/".join(filter(None, (self.group, set_name, self.name)))
