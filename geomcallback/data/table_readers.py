"""Reads CSV, Parquet and Arrow tables incrementally."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING

from geomcallback.data.content import select_columns
from geomcallback.data.files import MAX_RECORD_LENGTH, open_text_file, validate_expansion
from geomcallback.data.formats import format_path
from geomcallback.errors import TextError

if TYPE_CHECKING:
    from pyarrow import RecordBatch

_BATCH_SIZE = 8
_ID_LIST = re.compile(r"\[\s*-?\d[-\d,\s]*\]")  # as Python or NumPy prints it


def read_csv_rows(path: Path, encoding: str, field: str | None) -> Iterator[tuple[str, object]]:
    """Yield the source label and the cells of each row. The header decides among comma, semicolon and tab.

    Raises:
        TextError: The header lacks the field, or a row is malformed or past the limit of length.
    """
    with open_text_file(path, encoding) as file:
        record_length = line_count = 0

        def iter_lines() -> Iterator[str]:
            nonlocal record_length, line_count
            while line := file.read_line():
                if (record_length := record_length + len(line)) > MAX_RECORD_LENGTH:
                    raise TextError(f"{file.label} has a row over the limit of {MAX_RECORD_LENGTH:,} characters")
                line_count += 1
                yield line

        lines = iter_lines()
        first_line = next((line for line in lines if line.strip()), "")
        # A header without a delimiter has one column, whose cells may hold any of them. No cell holds NUL.
        delimiter = max("\0,;\t", key=re.sub(r'"[^"]*"', "", first_line).count)
        reader = csv.reader(chain([first_line], lines), delimiter=delimiter, strict=True)
        header: list[str] = []
        while True:
            label, record_length = f"{file.label}, line {line_count + 1 - (reader.line_num == 0)}", 0
            previous_limit = csv.field_size_limit(MAX_RECORD_LENGTH)  # a process-wide setting
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise TextError(f"{label} is not CSV ({error})") from None
            finally:
                csv.field_size_limit(previous_limit)
            if cells is None:
                return
            if not "".join(cells).strip():
                yield label, None
            elif not header:
                header = [name if name == field else name.lower() for name in map(str.strip, cells)]
                columns = _select_table_columns(path, header, field)
            elif len(cells) < max(map(header.index, columns)) + 1 or any(cells[len(header) :]):
                raise TextError(
                    f"{label} has {len(cells)} cells where the header has {len(header)}; "
                    f"quote each cell that holds {delimiter!r} or a line break"
                )
            else:
                yield label, {name: _parse_cell(cells[header.index(name)], name, label) for name in columns}


def _parse_cell(cell: str, column: str, label: str) -> object:
    if column != "text" and _ID_LIST.fullmatch(cell):
        with suppress(ValueError):
            return [int(number) for number in cell[1:-1].replace(",", " ").split()]
    if column in ("messages", "tools") and cell:
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            raise TextError(f"{label}: the column {column!r} must hold JSON") from None
    return cell or None


def read_parquet_rows(path: Path, field: str | None) -> Iterator[tuple[str, object]]:
    """Yield the source label and the used columns of each row. Raises TextError for an invalid file."""
    with _translate_arrow_errors(path, "Parquet"):
        from pyarrow import parquet

        # With a buffer, pages are read as needed; without one, a row group's whole column is read at once.
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            columns = _select_table_columns(path, file.schema_arrow.names, field)

            def iter_batches() -> Iterator["RecordBatch"]:
                for index in range(file.num_row_groups):
                    group = file.metadata.row_group(index)
                    for chunk in map(group.column, range(group.num_columns)):
                        if chunk.path_in_schema.partition(".")[0] in columns:
                            validate_expansion(path, chunk.total_compressed_size, chunk.total_uncompressed_size)
                    yield from file.iter_batches(_BATCH_SIZE, [index], columns, use_threads=False)

            yield from _iter_batch_rows(path, iter_batches())


def read_arrow_rows(path: Path, field: str | None) -> Iterator[tuple[str, object]]:
    """Yield the source label and the used columns of each row of an Arrow file or stream. Raises TextError."""
    with _translate_arrow_errors(path, "Arrow"):
        import pyarrow

        with pyarrow.memory_map(str(path)) as file:
            if file.read_at(6, 0) == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pyarrow.ipc.open_stream(file)
            columns = _select_table_columns(path, reader.schema.names, field)
            yield from _iter_batch_rows(path, (batch.select(columns) for batch in batches))


def _select_table_columns(path: Path, names: list[str], field: str | None) -> list[str]:
    try:
        columns = select_columns(names, field)
    except TextError as error:
        raise TextError(f"{format_path(path)}: {error}") from None
    if names.count(columns[0]) > 1:
        raise TextError(f"{format_path(path)} has {names.count(columns[0])} columns named {columns[0]!r}, expected one")
    return columns


def _iter_batch_rows(path: Path, batches: Iterable["RecordBatch"]) -> Iterator[tuple[str, object]]:
    labels = (f"{format_path(path)}, row {index}" for index in count())
    for batch in batches:
        for index in range(batch.num_rows):
            row, label = batch.slice(index, 1), next(labels)
            if row.nbytes > MAX_RECORD_LENGTH:
                raise TextError(f"{label} has {row.nbytes:,} bytes, over the limit of {MAX_RECORD_LENGTH:,}")
            yield label, row.to_pylist()[0]


@contextmanager
def _translate_arrow_errors(path: Path, format_name: str) -> Iterator[None]:
    try:
        from pyarrow import ArrowException
    except ImportError as error:
        raise TextError(f"reading {format_path(path)} requires PyArrow: pip install pyarrow") from error
    try:
        yield
    except (ArrowException, OSError, UnicodeError) as error:
        raise TextError(
            f"{format_path(path)} is truncated, unreadable or not {format_name} ({type(error).__name__})"
        ) from error
