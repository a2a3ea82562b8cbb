"""`geomcallback report`."""

from typing import Annotated

from typer import Argument, Option

from geomcallback.data.formats import format_path


def run_report(
    runs: Annotated[list[str], Argument(help="Log directories or history files, as paths or URLs, to overlay.")],
    output: Annotated[str, Option("--output", "--out", "-o", help="The page to write.")] = "geom-report.html",
) -> None:
    """Write one HTML page that needs no network."""
    from geomcallback.reporting.page import write_report

    write_report(runs, output)
    print(format_path(output))
