"""Converts users' numbers to NumPy arrays. Imports no PyTorch."""

import numpy as np


def to_float_array(values: object) -> np.ndarray:
    """Return `values` as float64. Accepts tensors and lists of them: on any device, in bfloat16 or with a gradient."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().double().numpy()
    elif isinstance(values, (list, tuple)) and not set(map(type, values)) <= {int, float}:
        values = [to_float_array(value) for value in values]
    return np.asarray(values, dtype=float)
