"""The options that several commands share. Importing this module imports no PyTorch."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from geomcallback.config import MonitorConfig

if TYPE_CHECKING:
    from geomcallback.checkpoints.base import LoadOptions
    from geomcallback.checkpoints.evaluator import CheckpointEvaluator

EXIT_ERROR, EXIT_ALERT, EXIT_INTERRUPT = 2, 3, 130


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter of `command` in place of that parameter."""
    groups: dict[str, type] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(group := parameter.annotation) and isinstance(group, type):
            groups[parameter.name] = group
            parameters += inspect.signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def run_command(**values: object) -> None:
        built = {name: group(**{f.name: values.pop(f.name) for f in fields(group)}) for name, group in groups.items()}
        command(**values, **built)

    run_command.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


@dataclass(frozen=True)
class ProbeOptions:
    """The texts, and how to measure them."""

    files: Annotated[
        list[str] | None,
        Argument(help="Text files, JSON, tables, token files, directories or glob patterns.", metavar="TEXT"),
    ] = None
    dataset: Annotated[str | None, Option(help="A Hugging Face data set to stream, as NAME[:CONFIG]:SPLIT.")] = None
    field: Annotated[str | None, Option(help="The field to read. Default: input_ids, text or messages.")] = None
    encoding: Annotated[str, Option(help="The encoding of the files.")] = "utf-8"
    token_dtype: Annotated[str | None, Option(help="The dtype of a .bin token file, such as uint16.")] = None
    documents: Annotated[int | None, Option(help="The maximum number of documents.")] = None
    tokens: Annotated[int | None, Option(help="The length of a document.")] = None
    context: Annotated[int | None, Option(help="The tokens that each prediction sees.")] = None
    stride: Annotated[str, Option(help="1 is the definition; auto shares windows where that is safe.")] = "auto"
    generate: Annotated[int, Option(help="Also continue prompts by this many tokens, and detect loops.")] = 0
    temperature: Annotated[float, Option(help="The temperature of generation; 0 is greedy.")] = 0.7
    forward: Annotated[str | None, Option(help="MODULE:FUNCTION, where FUNCTION(model, input_ids) gives logits.")] = (
        None
    )

    def build_keywords(self) -> dict[str, Any]:
        """Return the options that are set, as keyword arguments of `ProbeConfig`."""
        from geomcallback.checkpoints.base import import_callable

        keywords = {name: value for name, value in vars(self).items() if name not in ("files", "dataset")}
        keywords["stride"] = int(self.stride) if self.stride.isdecimal() else self.stride
        keywords["forward"] = self.forward and import_callable("--forward", self.forward)
        return {name: value for name, value in keywords.items() if value is not None}

    def open_texts(self) -> object:
        """Return the value of `texts`, or None. Raises TextError, so that a bad file fails before a model loads."""
        from geomcallback.data.command_line import open_texts

        return open_texts(self.files or [], self.dataset, self.field, self.encoding, self.token_dtype)


@dataclass(frozen=True)
class ModelOptions:
    """How to load models."""

    tokenizer: Annotated[str | None, Option(help="A hub name or a directory. Default: the model's own.")] = None
    module: Annotated[str | None, Option(help="The class of Lightning checkpoints, as MODULE:CLASS.")] = None
    loader: Annotated[str | None, Option(help="MODULE:FUNCTION, where FUNCTION(path) returns the model.")] = None
    device: Annotated[str | None, Option(help="Such as cuda:1. Default: the best available; cpu in watch.")] = None
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the model's own code.")] = False
    allow_pickle: Annotated[bool, Option("--allow-pickle", help="Load pickles that hold more than weights.")] = False

    def build_load_options(self, default_device: str | None = None) -> "LoadOptions":
        """Return the options of a checkpoint loader."""
        from geomcallback.checkpoints.base import LoadOptions

        return LoadOptions(
            device=self.device or default_device,
            trust_remote_code=self.trust_remote_code,
            allow_pickle=self.allow_pickle,
            module=self.module,
        )


@dataclass(frozen=True)
class RunOptions:
    """The options of `sweep` and `watch`."""

    pattern: Annotated[str | None, Option(help="A glob pattern, relative to RUN, that selects checkpoints.")] = None
    output: Annotated[str | None, Option("--output", "--out", help="The log directory. Default: geom-sweep.")] = None
    protocol: Annotated[str | None, Option(help="standard, small or a run's directory. Default: RUN's own.")] = None
    report_to: Annotated[list[str] | None, Option(help="wandb, mlflow or trackio. Repeatable.")] = None
    log_text: Annotated[bool, Option("--log-text", help="Let the logs quote the measured text.")] = False
    alert: Annotated[list[str] | None, Option(help="KIND=off or KIND=THRESHOLD. Repeatable.")] = None
    fail_on_alert: Annotated[
        bool, Option("--fail-on-alert", help=f"Exit with status {EXIT_ALERT} on a critical alert.")
    ] = False

    def build_evaluator(
        self, run: str, probe: ProbeOptions, model: ModelOptions, load_options: "LoadOptions"
    ) -> "CheckpointEvaluator":
        """Validate the options, and return the evaluator of the checkpoints of `run`."""
        from geomcallback.checkpoints.evaluator import CheckpointEvaluator

        config = MonitorConfig(
            **probe.build_keywords(),
            texts=probe.open_texts(),
            every=1,
            protocol=self.protocol,
            report_to=self.report_to or None,
            log_text=self.log_text,
            alerts=dict(map(_parse_alert_option, self.alert)) if self.alert else None,
        )
        return CheckpointEvaluator(run, self.output, config, load_options, model.tokenizer)


def _parse_alert_option(option: str) -> tuple[str, float | bool]:
    kind, _, value = option.partition("=")
    try:
        return kind, False if value == "off" else float(value)
    except ValueError:
        raise BadParameter(f"expected KIND=off or KIND=THRESHOLD, got {option!r}", param_hint="--alert") from None
