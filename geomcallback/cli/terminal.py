"""Prints results to standard output and progress to standard error, with control characters escaped."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from geomcallback.data.formats import escape_control_characters

if TYPE_CHECKING:
    from geomcallback.history.run_history import RunHistory

MAX_TABLE_WIDTH = 100


@contextmanager
def show_progress(unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of the completed and total counts. It updates a line in a terminal, or else prints one."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda completed, total: console.print(f"{unit}: {completed}/{total}", highlight=False)
        return
    columns = (SpinnerColumn(), unit, MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True) as progress:
        task = progress.add_task(unit, total=None)
        yield lambda completed, total: progress.update(task, completed=completed, total=total)


def print_table(title: str, columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a table of at most `MAX_TABLE_WIDTH` columns. A long cell wraps."""
    table = Table(
        title=_format_cell(title), title_justify="left", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False
    )
    for name in columns:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(_format_cell, row))
    console = Console()
    Console(width=min(console.width, MAX_TABLE_WIDTH) if console.is_terminal else MAX_TABLE_WIDTH).print(table)


def print_histories(histories: Mapping[str, "RunHistory"]) -> None:
    """Print the probes and the alerts of each curve."""
    columns = ("step", "corr_dim", "corr_dim_stderr", "perplexity", "stage")
    for title, history in histories.items():
        print_table(title, columns, [[getattr(record, name) for name in columns] for record in history.history])
        for alert in history.alerts:
            print(escape_control_characters(str(alert)))


def _format_cell(value: object) -> Text:
    if isinstance(value, bool):
        return Text("yes" if value else "")
    if isinstance(value, float):
        return Text("-" if math.isnan(value) else f"{value:.4g}")
    return Text(escape_control_characters(str(value)))  # Text, so that Rich reads no markup in it
