"""`geomcallback measure`."""

import json
from typing import Annotated

from typer import Argument, Option

from geomcallback.cli.measure_output import MeasureOutput, build_json, print_tables
from geomcallback.cli.options import ModelOptions, ProbeOptions
from geomcallback.cli.terminal import show_progress
from geomcallback.config import ProbeConfig


def run_measure(
    model: Annotated[str, Argument(help="A hub name or a checkpoint, quantized or not.")],
    probe_options: ProbeOptions,
    model_options: ModelOptions,
    revision: Annotated[str | None, Option(help="A hub revision, such as step1000.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, with every metric.")] = False,
    recurrences: Annotated[bool, Option("--recurrences", help="Show the closest pairs of positions.")] = False,
    neighbours: Annotated[int | None, Option(help="Show the positions nearest to this one.")] = None,
    along: Annotated[bool, Option("--along", help="Score each text along its length, for loops.")] = False,
    stress: Annotated[bool, Option("--stress", help="Also run the random-names stress test.")] = False,
) -> None:
    """Measure one model. By default: on the built-in prose, with 4,096 tokens and a context of 512."""
    from geomcallback import measure, stress_test
    from geomcallback.checkpoints.loading import load_model_and_tokenizer
    from geomcallback.data.documents import BUILTIN_TEXT_DIRECTORY

    keywords = probe_options.build_keywords()
    config, texts = ProbeConfig(**keywords), probe_options.open_texts()
    module, tokenizer = load_model_and_tokenizer(
        model, model_options.build_load_options(), revision, model_options.loader, model_options.tokenizer
    )
    with show_progress("documents") as report_progress:
        result = measure(
            module,
            BUILTIN_TEXT_DIRECTORY if texts is None else texts,
            tokenizer,
            **keywords,
            repetition=True,
            keep_states=along or neighbours is not None,
            progress=report_progress,
        )
        states = [document.states for document in result.documents if document.states]
        output = MeasureOutput(
            result,
            along=[item.along() for item in states] if along else None,
            neighbours=None if neighbours is None else [item.neighbours(neighbours) for item in states],
            stress=stress_test(module, tokenizer, temperature=config.temperature, forward=config.forward)
            if stress
            else None,
        )
    if as_json:
        print(json.dumps(build_json(output), allow_nan=False))
    else:
        print_tables(output, recurrences, neighbours)
