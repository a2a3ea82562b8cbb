"""`geomcallback sweep`."""

from typing import Annotated

from typer import Argument, Exit, Option

from geomcallback.cli.options import EXIT_ALERT, ModelOptions, ProbeOptions, RunOptions
from geomcallback.cli.terminal import print_histories, show_progress


def run_sweep(
    run: Annotated[str, Argument(help="A directory of checkpoints, or a hub model with a branch for each step.")],
    probe_options: ProbeOptions,
    model_options: ModelOptions,
    run_options: RunOptions,
    revisions: Annotated[str | None, Option(help="Hub revisions, as step1,step8. Default: every stepN.")] = None,
) -> None:
    """Measure every checkpoint of a run, in step order. Run it again to continue after the last one measured."""
    from geomcallback.checkpoints.sweep import find_checkpoints, sweep_checkpoints

    load_options = model_options.build_load_options()
    with run_options.build_evaluator(run, probe_options, model_options, load_options) as evaluator:
        checkpoints = find_checkpoints(run, load_options, model_options.loader, run_options.pattern, revisions)
        with show_progress("checkpoints") as report_progress:
            sweep_checkpoints(checkpoints, evaluator, report_progress)
    print_histories(evaluator.histories)
    if run_options.fail_on_alert and evaluator.has_critical_alert:
        raise Exit(EXIT_ALERT)
