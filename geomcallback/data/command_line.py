"""Opens the texts that a command names."""

from collections.abc import Sequence
from pathlib import Path

from geomcallback.data.readers import TextSource, read_file_rows
from geomcallback.data.sources import list_files
from geomcallback.errors import TextError


def open_texts(
    paths: Sequence[str], dataset: str | None, field: str | None, encoding: str, token_dtype: str | None
) -> object:
    """Return `paths` as a value of `texts`, or the stream `dataset`, or None if there is neither.

    Raises:
        TextError: Both are given, or the first row of a path cannot be read.
    """
    if dataset is not None:
        name, *selectors = dataset.split(":")
        if paths or len(selectors) not in (1, 2):
            raise TextError(f"--dataset takes NAME:SPLIT or NAME:CONFIG:SPLIT and no files beside it, got {dataset!r}")
        from datasets import load_dataset

        return load_dataset(name, *selectors[:-1], split=selectors[-1], streaming=True)
    for path in paths:
        _, row = next(read_file_rows(list_files(path)[0], field, encoding, token_dtype))
        if isinstance(row, TextSource):
            row.read_prefix(2**12)
    return [Path(path) for path in paths] or None
