"""Converts a measurement to the scalars that a run logs."""

import math
from typing import TYPE_CHECKING

from geomcallback.metrics.registry import METRIC_SPECS

if TYPE_CHECKING:
    from geomcallback.probe.results import Measurement


def compute_scalars(measurement: "Measurement") -> dict[str, float]:
    """Collect every registered metric of a probe.

    Args:
        measurement: The result of a probe.

    Returns:
        The finite values by tag: first those over all documents, then those of each named set.
    """
    scalars = {}
    for set_name, part in {"": measurement, **measurement.sets}.items():
        for spec in METRIC_SPECS:
            if (spec.read or spec.compute) and (spec.is_per_set or not set_name):
                value = spec.read(part) if spec.read else part.metrics.get(spec.name, math.nan)
                if math.isfinite(value):
                    scalars[spec.format_tag(set_name)] = float(value)
    return scalars
