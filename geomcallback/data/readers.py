"""Selects the reader of a file, and maps token files to memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from geomcallback.data.files import read_text_prefix
from geomcallback.data.formats import detect_format, format_path
from geomcallback.data.json_reader import read_json_rows
from geomcallback.data.table_readers import read_arrow_rows, read_csv_rows, read_parquet_rows
from geomcallback.errors import TextError

_TOKEN_DTYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")


@dataclass(frozen=True)
class TextSource:
    """The row of a text file, which is read only as far as its document needs."""

    path: Path
    encoding: str

    def read_prefix(self, length: int) -> str:
        """Return the first `length` characters. Raises TextError if the file is empty or is not text."""
        return read_text_prefix(self.path, length, self.encoding)


@dataclass(frozen=True, repr=False)
class TokenStream:
    """The row of a flat array of token ids, which is cut into consecutive documents."""

    ids: np.ndarray


def read_file_rows(
    path: Path, field: str | None, encoding: str, token_dtype: str | None
) -> Iterator[tuple[str, object]]:
    """Yield the source label and the value of each row of a file or a saved data set.

    Raises:
        TextError: The file is empty, malformed, ambiguous or past a limit.
    """
    is_empty = True
    for labelled_row in _open_rows(path, field, encoding, token_dtype):
        is_empty = False
        yield labelled_row
    if is_empty:
        raise TextError(f"{format_path(path)} is empty")


def _open_rows(path: Path, field: str | None, encoding: str, token_dtype: str | None) -> Iterator[tuple[str, object]]:
    label, file_format = format_path(path), detect_format(path)
    if path.is_dir():
        return _read_saved_dataset(path)
    match file_format.name:
        case "text":
            return iter([(label, TextSource(path, encoding))])
        case "json":
            return read_json_rows(path, encoding)
        case "csv":
            return read_csv_rows(path, encoding, field)
        case "archive":
            raise TextError(f"{label} is an archive; extract it, and give the files")
        case _ if file_format.compression:
            raise TextError(f"{label} is {file_format.compression}-compressed, but needs random access; decompress it")
        case "parquet":
            return read_parquet_rows(path, field)
        case "arrow":
            return read_arrow_rows(path, field)
    ids = _map_token_file(path, token_dtype)
    if ids.ndim == 1:
        return iter([(label, TokenStream(ids))])
    return ((f"{label}, row {index}", row) for index, row in enumerate(ids))


def _read_saved_dataset(path: Path) -> Iterator[tuple[str, object]]:
    from datasets import load_from_disk

    if isinstance(dataset := load_from_disk(str(path)), Mapping):
        raise TextError(f"{format_path(path)} holds the splits {list(dataset)}; give the directory of one")
    return ((f"{format_path(path)}, row {index}", row) for index, row in enumerate(dataset))


def _map_token_file(path: Path, token_dtype: str | None) -> np.ndarray:
    label = format_path(path)
    try:
        with path.open("rb") as file:
            has_header = file.read(6) == np.lib.format.MAGIC_PREFIX
    except OSError as error:
        raise TextError(f"cannot read {label}: {error.strerror}") from error
    if not has_header:  # also a `.npy` file that `np.memmap` wrote
        return _map_headerless_file(path, token_dtype)
    try:
        ids = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise TextError(f"{label} is truncated, or holds Python objects; expected an integer array") from error
    if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
        raise TextError(f"{label} must hold integers in 1 or 2 dimensions, got {ids.dtype} of shape {list(ids.shape)}")
    return ids


def _map_headerless_file(path: Path, token_dtype: str | None) -> np.ndarray:
    label, size = format_path(path), path.stat().st_size
    if token_dtype not in _TOKEN_DTYPES:
        raise TextError(
            f"{label} has no header that states its dtype, so token_dtype (--token-dtype) must be one of "
            f"{', '.join(_TOKEN_DTYPES)}, got {token_dtype!r}"
        )
    dtype = np.dtype(token_dtype).newbyteorder("<")
    if not size or size % dtype.itemsize:
        raise TextError(f"{label} has {size:,} bytes, expected a positive multiple of {dtype.itemsize} ({token_dtype})")
    ids = np.memmap(path, dtype, mode="r")
    prefix = ids[:4096]
    # The high half of a wider integer is 0, or up to 3 in the largest vocabularies.
    if len(prefix) >= 32 and prefix[1::2].max() <= 3 and prefix[::2].max() > 15:
        raise TextError(f"every second id of {label} is near 0: its dtype is wider than token_dtype={token_dtype!r}")
    return ids
