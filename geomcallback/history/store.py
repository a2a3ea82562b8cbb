"""Finds, reads and writes history files."""

import os
import posixpath
from collections.abc import Collection, Sequence
from itertools import count

from geomcallback.history.files import StoredFile
from geomcallback.history.records import Header
from geomcallback.history.run_history import RunHistory

HISTORY_FILE_NAME = "geom-history.jsonl"
SWEEP_CURVE_PREFIX = "sweep of "


def read_history(path: str | os.PathLike[str]) -> RunHistory:
    """Read a run's history.

    Args:
        path: A history file, a log directory, or a run's directory above it. URLs that fsspec knows work too.

    Returns:
        The curve. If a directory holds a live curve and sweeps of it, the live one.

    Raises:
        FileNotFoundError: There is no history file at or below `path`.
        ValueError: The file is no history or has a newer format, or `path` holds several curves.
    """
    url = os.fspath(path)
    for file in (StoredFile(url), StoredFile(posixpath.join(url, HISTORY_FILE_NAME))):
        if file.get_size() is not None:
            return _read_file(file)
    curves = select_live_curves(find_curves(url))
    if not curves:
        raise FileNotFoundError(f"{url} holds no {HISTORY_FILE_NAME}")
    if len(curves) > 1:
        raise ValueError(f"{url} holds {len(curves)} curves; pass one of {', '.join(curves)}")
    return next(iter(curves.values()))


def find_curves(url: str) -> dict[str, RunHistory]:
    """Return each curve at or below `url` by its directory, the most recently written last.

    A resumed run can leave one curve in several directories. The last attempt stands for all of them.
    """
    root = StoredFile(url)
    if root.get_size() is not None:
        return {url: _read_file(root)}
    paths = [path for path in root.filesystem.find(root.path) if posixpath.basename(path) == HISTORY_FILE_NAME]
    if len(paths) > 1:
        paths.sort(key=root.filesystem.modified)
    attempts: dict[Header, tuple[str, RunHistory]] = {}
    for path in reversed(paths):
        file = StoredFile(posixpath.join(url, posixpath.relpath(path, root.path)))
        run_history = _read_file(file)
        _, latest = attempts.setdefault(run_history.header, (posixpath.dirname(file.url), run_history))
        if latest is not run_history:
            latest.merge_abandoned(run_history)
    return dict(reversed(attempts.values()))


def select_live_curves(curves: dict[str, RunHistory]) -> dict[str, RunHistory]:
    """Leave out the curves of sweeps, unless there are no others."""
    live = {name: curve for name, curve in curves.items() if not curve.header.curve.startswith(SWEEP_CURVE_PREFIX)}
    return live or curves


def _read_file(file: StoredFile) -> RunHistory:
    return RunHistory.from_lines(file.read().decode("utf-8-sig").split("\n"), file.url)


class HistoryWriter:
    """Keeps one curve's history file equal to its `RunHistory`. A directory holds one curve.

    Args:
        base_directory: The first choice of directory. Then come its subdirectories geom-2, geom-3 and so on.
        run_history: It gains, as abandoned branches, the records that earlier attempts left in the file.
        previous_directory: Where the run wrote before a resume.
        excluded_directories: Directories that another process is writing.
    """

    def __init__(
        self,
        base_directory: str,
        run_history: RunHistory,
        previous_directory: str | None = None,
        excluded_directories: Collection[str] = (),
    ) -> None:
        self._run_history = run_history
        for number in count(1):
            self.directory = base_directory if number == 1 else posixpath.join(base_directory, f"geom-{number}")
            self._file = StoredFile(posixpath.join(self.directory, HISTORY_FILE_NAME))
            if self.directory not in excluded_directories:
                self.is_resumed = self._merge_earlier_attempt(self._file)
                if self.is_resumed or self._file.get_size() is None:
                    break
        if previous_directory not in (None, self.directory):
            self._merge_earlier_attempt(StoredFile(posixpath.join(str(previous_directory), HISTORY_FILE_NAME)))
        self._line_count = self._size = 0

    def has_other_writer(self) -> bool:
        """Return whether another process has written the file since the last call of `write`."""
        return bool(self._line_count) and self._file.get_size() not in (None, self._size)

    def write(self) -> None:
        """Store the lines that are not stored yet. After a failure, the next call stores them."""
        lines = self._run_history.lines
        if self._line_count and (not self._file.is_local or os.path.exists(self._file.path)):
            content = _join_lines(lines[self._line_count :])
            self._file.append(content)
            self._size += len(content)
        else:
            content = _join_lines(lines)
            self._file.replace(content)
            self._size = len(content)
        self._line_count = len(lines)

    def _merge_earlier_attempt(self, file: StoredFile) -> bool:
        try:
            stored = _read_file(file)
        except (OSError, ValueError):
            return False
        if stored.header == self._run_history.header:
            self._run_history.merge_abandoned(stored)
        return stored.header == self._run_history.header


def _join_lines(lines: Sequence[str]) -> bytes:
    return "".join(line + "\n" for line in lines).encode()
