"""The entry point of the command line."""

import io
import sys

import typer

from geomcallback.cli import measure, report, sweep, watch
from geomcallback.cli.options import EXIT_ERROR, EXIT_INTERRUPT, expand_option_groups
from geomcallback.data.formats import escape_control_characters
from geomcallback.errors import format_error

app = typer.Typer(
    help="Measure the correlation dimension of language models, from outside the training process.",
    add_completion=False,
    rich_markup_mode=None,
)
app.command("measure")(expand_option_groups(measure.run_measure))
app.command("sweep")(expand_option_groups(sweep.run_sweep))
app.command("watch")(expand_option_groups(watch.run_watch))
app.command("report")(report.run_report)


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and return its exit status. An error is one line on standard error."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale must not lose a result
    try:
        return int(app(arguments or ["--help"], prog_name="geomcallback", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return EXIT_INTERRUPT
    except Exception as error:
        message = error.format_message() if hasattr(error, "format_message") else format_error(error)
        message = message.removeprefix("ValueError: ").removeprefix("LoadOptionError: ")
        print(f"geomcallback: error: {escape_control_characters(message)}", file=sys.stderr)
        return EXIT_ERROR
