"""Concatenates results that are computed one chunk at a time."""

from collections.abc import Iterable

from torch import Tensor


def concatenate_chunks(chunks: Iterable[Tensor], row_count: int) -> Tensor:
    """`torch.cat` that frees each chunk as soon as it is copied.

    Even small chunks must not be kept in a list. The C heap allocates each one in the space that its large temporary
    has just freed, so the next temporary needs new memory, until the total is as large as without chunking.

    Args:
        chunks: One or more tensors that differ only in their first dimension.
        row_count: The sum of their first dimensions.

    Raises:
        ValueError: If there is no chunk, or the chunks hold fewer than `row_count` rows.
    """
    output, start = None, 0
    for chunk in chunks:
        output = chunk.new_empty(row_count, *chunk.shape[1:]) if output is None else output
        output[start : start + len(chunk)] = chunk
        start += len(chunk)
    if output is None or start != row_count:
        raise ValueError(f"expected at least one chunk and {row_count} rows in all, but got {start} rows")
    return output
