"""Determines a file's format and compression from its name."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

_FORMATS = {
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    **dict.fromkeys(("npy", "bin"), "tokens"),
    **dict.fromkeys(("zip", "tar", "tgz", "7z", "npz"), "archive"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
}
_COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "xz": "xz"}
_SHARD_NUMBER = r"(?:[-_.](?:part-?)?\d+(?:-of-\d+)?)?"
_FILE_NAME = re.compile(
    rf"(?:\.({'|'.join(_FORMATS)}))?{_SHARD_NUMBER}(?:\.({'|'.join(_COMPRESSIONS)}){_SHARD_NUMBER})?\Z"
)


@dataclass(frozen=True)
class FileFormat:
    """The name of a format, and the fsspec name of its compression."""

    name: str
    compression: str | None


def detect_format(path: Path) -> FileFormat:
    """Return the format of names such as `val.jsonl.zst` and `val.jsonl-00000-of-00008`. The default is text."""
    match = _FILE_NAME.search(path.name.lower())
    assert match is not None  # every part of the pattern is optional
    return FileFormat(_FORMATS.get(match[1], "text"), _COMPRESSIONS.get(match[2]))


def escape_control_characters(text: str) -> str:
    """Return `text` with each character that is not printable replaced by its Python escape sequence."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_path(path: str | os.PathLike[str]) -> str:
    """Return `path` in a form that is safe to print."""
    return escape_control_characters(os.fspath(path))
