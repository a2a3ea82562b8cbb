"""Copies between host and device, arranged so that a probe rarely waits for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload_indices(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Return integer `arrays` as int64 tensors on `device`, from one copy that does not synchronize."""
    flat = torch.from_numpy(np.concatenate([array.ravel() for array in arrays], dtype=np.int64))
    if device.type == "cuda":
        flat = flat.pin_memory()
    flat = flat.to(device, non_blocking=device.type != "mps")  # MPS would read the source after it is freed
    parts = flat.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def copy_to_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Return `tensors` as flat arrays of their common dtype, with one synchronization."""
    if not tensors:
        return []
    flat = torch.cat([tensor.flatten().to(tensors[0].device) for tensor in tensors]).cpu().numpy()
    return np.split(flat, np.cumsum([tensor.numel() for tensor in tensors[:-1]], dtype=int))
