"""Resolves paths, glob patterns and directories to the files to read."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from geomcallback.config import get_named_sets
from geomcallback.data.formats import detect_format, format_path
from geomcallback.errors import TextError

_MAX_PATH_LENGTH = 4096
_METADATA_NAME = re.compile(
    r"(readme|licen[cs]e|unlicense|copying|copyright|notice|citation|changelog|authors|contributing|code_of_conduct"
    r"|datasheet|(data|dataset|model)[-_]?card|(md5|sha\d+)sums?|checksums?)(\.(md|txt|rst|cff|bib|html|pdf))?"
    r"|(readme|licen[cs]e)[-_.](mit|apache|bsd|cc|gpl|data|code|[a-z]{2}\b).*|licenses"
    r"|(dataset_infos?|croissant|datapackage|manifest|meta|metadata|stats)\.json|.*\.(md5|sha\d+|lock|crc)"
    r"|_success|_(common_)?metadata|thumbs\.db|desktop\.ini|__macosx|__pycache__|\..*",
    re.IGNORECASE | re.DOTALL,
)
# Beside tables or token files these are scripts, indices and figures. Without such files they may be the corpus.
_SUPPORT_SUFFIXES = {".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".log", ".idx", ".pkl", ".png", ".jpg", ".svg"}
_SPLIT_NAME = re.compile(r"(?<![a-z])(?:(train(?:ing)?)|val|valid|validation|dev|test|eval)(?![a-z])")


def resolve_text_paths(texts: object) -> object:
    """Convert each bare string in `texts` to a path or a glob pattern. Raises TextError if it matches nothing."""
    if texts is None:
        return None
    sets = dict(get_named_sets(texts))
    for name, source in sets.items():
        if isinstance(source, (str, os.PathLike)):
            if not _match_paths(os.fspath(source)):
                is_path = not isinstance(source, str) or _resembles_path(source)
                label = format_path(source) if is_path else f"a string of {len(str(source)):,} characters"
                raise TextError(f"no such file or directory: {label}. A bare string is a path; put text in a list")
            sets[name] = Path(os.path.expanduser(source))
    return sets if isinstance(texts, Mapping) else sets[""]


def are_paths(items: Sequence[object]) -> bool:
    """Return whether every item is a path, or a string that names an existing file or matches one.

    Raises:
        TextError: Some strings name files, and the others are file names that do not exist.
    """
    strings = [item for item in items if isinstance(item, str)]
    if not items or not all(isinstance(item, (str, os.PathLike)) for item in items):
        return False
    if all(map(_match_paths, strings)):
        return True
    if all(_resembles_path(item) and Path(item).suffix for item in strings) and any(map(_match_paths, strings)):
        missing = next(item for item in strings if not _match_paths(item))
        raise TextError(f"no such file or directory: {format_path(missing)}, in a list of other paths that exist")
    return False


def is_saved_dataset(path: Path) -> bool:
    """Return whether `path` was written by `save_to_disk` of Hugging Face Datasets."""
    is_split = (path / "dataset_info.json").is_file() and (path / "state.json").is_file()
    return is_split or (path / "dataset_dict.json").is_file()


def list_files(path: str | os.PathLike[str]) -> list[Path]:
    """Return the files and saved data sets that a path or glob pattern selects, sorted by name.

    Raises:
        TextError: It selects nothing, or is a directory that holds a training split beside another split.
    """
    matches = _match_paths(os.fspath(path))
    if not matches:
        raise TextError(f"no such file or directory: {format_path(path)}")
    if not os.path.exists(os.path.expanduser(path)):  # `data/*` selects what `data` does
        matches = [match for match in matches if not _METADATA_NAME.fullmatch(match.name)] or matches
    return [file for match in matches for file in (_list_directory(match) if match.is_dir() else [match])]


def _match_paths(pattern: str) -> list[Path]:
    if not pattern or len(pattern) > _MAX_PATH_LENGTH or "\0" in pattern:
        return []
    pattern = os.path.expanduser(pattern)
    if os.path.exists(pattern):
        return [Path(pattern)]
    matches = sorted(map(Path, glob.glob(pattern, recursive=True))) if "\n" not in pattern else []
    return [match for match in matches if "**" not in pattern or not match.is_dir()]


def _resembles_path(value: str) -> bool:
    """Return whether an error may quote `value`, which could also be text."""
    return bool(re.fullmatch(r"[!-~]{1,255}|[^\n]{1,255}\.[A-Za-z]\w{1,7}", value))


def _list_directory(directory: Path) -> list[Path]:
    files = list(_walk_directory(directory, frozenset()))
    data_files = [file for file in files if detect_format(file).name != "text"]
    if data_files:
        files = [file for file in files if file.suffix.lower() not in _SUPPORT_SUFFIXES]
    if not files:
        raise TextError(f"the directory {format_path(directory)} is empty, apart from hidden and metadata files")
    # An essay may have "train" or "test" in its title, so a text file counts only if that is its whole name.
    named = data_files + [file for file in files if _SPLIT_NAME.fullmatch(file.stem.lower())]
    splits = {
        bool(match[1]): file
        for file in reversed(named)
        if (match := _SPLIT_NAME.search(str(file.relative_to(directory)).lower()))
    }
    if len(splits) > 1:
        raise TextError(
            f"{format_path(directory)} holds a training split and a held-out split, such as "
            f"{format_path(splits[False])}; give the files of one split, or a glob pattern"
        )
    return files


def _walk_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if is_saved_dataset(directory):
        yield directory
    elif (resolved := directory.resolve()) not in ancestors:  # a symbolic link can form a cycle
        for entry in sorted(directory.iterdir()):
            if not _METADATA_NAME.fullmatch(entry.name):
                yield from _walk_directory(entry, ancestors | {resolved}) if entry.is_dir() else [entry]
