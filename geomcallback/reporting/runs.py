"""Reads the runs of a report, and names them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from geomcallback.history.files import StoredFile
from geomcallback.history.run_history import RunHistory
from geomcallback.history.store import HISTORY_FILE_NAME, find_curves

MAX_RUN_COUNT = 24  # one colour each
_DEFAULT_PATH_PARTS = ("geom", HISTORY_FILE_NAME)


@dataclass(frozen=True)
class Run:
    """One curve, with a short `name` that is unique in its report."""

    name: str
    run_history: RunHistory


def read_runs(urls: Sequence[str]) -> list[Run]:
    """Return every curve at or below `urls`, leaving out attempts whose records another attempt holds too.

    Raises:
        ValueError: A path does not exist or holds no records, or there are more than `MAX_RUN_COUNT` curves.
    """
    if not urls:
        raise ValueError("runs must name at least one log directory or history file, got none")
    curves: dict[str, RunHistory] = {}
    for url in map(os.fspath, urls):
        if not StoredFile(url).exists():
            raise ValueError(f"no such file or directory: {url}")
        found = {location: curve for location, curve in find_curves(url).items() if curve.entries}
        if not found:
            raise ValueError(f"{url} holds no {HISTORY_FILE_NAME} with a record in it")
        for location, curve in sorted(found.items()):
            curves = {key: other for key, other in curves.items() if not _contains_attempt(curve, other)}
            if not any(_contains_attempt(other, curve) for other in curves.values()):
                curves[location] = curve
    if len(curves) > MAX_RUN_COUNT:
        raise ValueError(f"a report shows at most {MAX_RUN_COUNT} runs, got {len(curves)}: pass fewer directories")
    names = shorten_paths([StoredFile(location).path for location in curves])
    return [Run(name, curve) for name, curve in zip(names, curves.values(), strict=True)]


def shorten_paths(paths: Sequence[str]) -> list[str]:
    """Return a distinct name for each path, without the leading and trailing directories that all of them share."""
    # A URL's credentials and query may be secret, and the page is made to be shared.
    rows = [re.sub(r"^\w+://([^/]*@)?([^?]*).*", r"\2", path).strip("/").split("/") for path in paths]
    for row in rows:
        while len(row) > 1 and row[-1] in _DEFAULT_PATH_PARTS:
            row.pop()
    for index in (0, -1):
        while all(len(row) > 1 and row[index] == rows[0][index] for row in rows):
            for row in rows:
                row.pop(index)
    names = ["/".join(row) for row in rows]
    return names if len(set(names)) == len(names) else [f"{number}: {name}" for number, name in enumerate(names, 1)]


def _contains_attempt(curve: RunHistory, attempt: RunHistory) -> bool:
    """A resumed run holds the records of its earlier attempts. Two forks of one checkpoint do not hold each other's."""
    return curve.header == attempt.header and _identify_entries(attempt) <= _identify_entries(curve)


def _identify_entries(curve: RunHistory) -> set[str]:
    return {repr(entry) for branch in (curve, *curve.abandoned) for entry in branch.entries}
