"""`geomcallback watch`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from geomcallback.cli.options import EXIT_ALERT, ModelOptions, ProbeOptions, RunOptions
from geomcallback.cli.terminal import print_histories
from geomcallback.data.formats import format_path


def run_watch(
    run: Annotated[
        Path, Argument(help="The directory that receives checkpoints. It need not exist yet.", file_okay=False)
    ],
    probe_options: ProbeOptions,
    model_options: ModelOptions,
    run_options: RunOptions,
    poll: Annotated[float, Option(help="The seconds between scans of RUN.", min=0.01)] = 10,
    idle_timeout: Annotated[float | None, Option(help="Exit after this many seconds with no change.", min=0)] = None,
) -> None:
    """Measure the checkpoints of a run while another process writes them."""
    from geomcallback.checkpoints.discovery import DirectoryScanner
    from geomcallback.checkpoints.watch import watch_checkpoints

    load_options = model_options.build_load_options(default_device="cpu")  # training may need all GPU memory
    scanner = DirectoryScanner(run, load_options, model_options.loader, run_options.pattern)
    with run_options.build_evaluator(str(run), probe_options, model_options, load_options) as evaluator:
        print(f"watching {format_path(run)}, measuring on {load_options.device}", file=sys.stderr)
        for checkpoint in watch_checkpoints(scanner, evaluator, poll, idle_timeout):
            record = evaluator.histories[checkpoint.stage].history[-1]
            print(
                f"step {record.step}: corr_dim {record.corr_dim:.4g}, perplexity {record.perplexity:.4g}",
                file=sys.stderr,
            )
            if run_options.fail_on_alert and evaluator.has_critical_alert:
                break
    print_histories(evaluator.histories)
    if run_options.fail_on_alert and evaluator.has_critical_alert:
        raise Exit(EXIT_ALERT)
