"""One spec a metric, and the conversion of a measurement to scalars by tag. Imports no PyTorch."""

from geomcallback.metrics.scalars import compute_scalars

__all__ = ["compute_scalars"]
