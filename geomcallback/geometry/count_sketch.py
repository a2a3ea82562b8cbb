"""A count sketch with fixed random signs. It preserves squared distances to about sqrt(2 / width)."""

import torch
from torch import Tensor


def generate_sketch_signs(count: int, device: torch.device) -> Tensor:
    """Return `count` float32 signs on `device`. They are the same on every call, and use no global generator."""
    bits = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * bits - 1).float().to(device, non_blocking=True)


def apply_count_sketch(rows: Tensor, signs: Tensor, width: int) -> Tensor:
    """Return [len(rows), width]: column j sums the signed columns of `rows` whose index is j modulo `width`."""
    sketch = rows.new_zeros(len(rows), width)
    for block, block_signs in zip(rows.split(width, dim=1), signs.split(width), strict=True):
        sketch[:, : block.shape[1]].addcmul_(block, block_signs)
    return sketch
