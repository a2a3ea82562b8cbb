"""Opens text files, compressed or not, within the size limits."""

import io
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from fsspec.compression import compr

from geomcallback.data.formats import detect_format, format_path
from geomcallback.errors import TextError

MAX_RECORD_LENGTH = 2**26  # characters
MAX_EXPANSION_RATIO = 200  # prose compresses about 3 to 1, and logs or padded ids about 30 to 1
_UNCHECKED_EXPANSION = 2**26  # bytes


def validate_expansion(path: Path, compressed_size: int, expanded_size: int) -> None:
    """Raise TextError if `compressed_size` bytes of `path` expand more than the limit allows."""
    if expanded_size > max(_UNCHECKED_EXPANSION, MAX_EXPANSION_RATIO * compressed_size):
        raise TextError(
            f"{format_path(path)} expands from {compressed_size:,} to {expanded_size:,} bytes; past "
            f"{_UNCHECKED_EXPANSION:,} bytes, the limit of a compressed file is {MAX_EXPANSION_RATIO} to 1"
        )


class _DecompressedStream(io.RawIOBase):
    def __init__(self, path: Path, file: BinaryIO, compression: str) -> None:
        self._path, self._file, self._compression = path, file, compression
        self._stream = compr[compression](file, mode="rb")
        self._expanded_size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        try:
            size = self._stream.readinto1(buffer)
        except Exception as error:  # each codec has its own error class, and gzip's message quotes the file
            raise TextError(
                f"{format_path(self._path)} is truncated, or is not {self._compression}-compressed as its name says"
            ) from error
        self._expanded_size += size
        validate_expansion(self._path, self._file.tell(), self._expanded_size)
        return size


class TextFile:
    """Decoded text with newlines translated, without a byte-order mark, and checked for binary content."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self.label = format_path(path)
        self._stream = stream

    def read(self, length: int) -> str:
        """Return the next `length` characters, or fewer at the end of the file."""
        return self._validate(self._stream.read(length))

    def read_line(self) -> str:
        """Return the next line, cut off just past `MAX_RECORD_LENGTH` characters."""
        return self._validate(self._stream.readline(MAX_RECORD_LENGTH + 1)).removeprefix("\ufeff")

    def _validate(self, text: str) -> str:
        if "\0" in text:
            raise TextError(
                f"{self.label} holds NUL bytes: it is binary, or needs the encoding option (such as utf-16-le)"
            )
        return text


@contextmanager
def open_text_file(path: Path, encoding: str) -> Iterator[TextFile]:
    """Open `path` for reading. Raises TextError, also from the block, if it cannot be read or decoded."""
    compression = detect_format(path).compression
    try:
        with path.open("rb") as file:
            stream = io.BufferedReader(_DecompressedStream(path, file, compression)) if compression else file
            with io.TextIOWrapper(stream, encoding) as text_stream:
                yield TextFile(path, text_stream)
    except UnicodeError:
        raise TextError(
            f"{format_path(path)} is not {encoding} text: it is binary, is compressed without a suffix such as .gz, "
            "or needs the encoding option (such as encoding='cp1252', or --encoding utf-16)"
        ) from None
    except (OSError, LookupError) as error:
        raise TextError(f"cannot read {format_path(path)}: {getattr(error, 'strerror', error)}") from error


def read_text_prefix(path: Path, length: int, encoding: str) -> str:
    """Return the first `length` characters of a text file. Raises TextError if it is empty or is not text."""
    with open_text_file(path, encoding) as file:
        text = file.read(length + 1).removeprefix("\ufeff")[:length]
    if not text.strip() and len(text) < length:
        raise TextError(f"{file.label} is empty")
    if text.startswith("version https://git-lfs"):
        raise TextError(f"{file.label} is a Git LFS pointer; run `git lfs pull` to get the data")
    if text.startswith('{"') and not path.suffix[1:].isalpha():
        raise TextError(f"{file.label} starts as JSON but has no suffix; add .jsonl for records, or .txt for text")
    return text
