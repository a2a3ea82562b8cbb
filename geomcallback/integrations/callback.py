"""One callback for every trainer, which imports none of them."""

import os
from collections.abc import Callable, Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Literal

from geomcallback.config import AlertAction, MonitorConfig
from geomcallback.history.records import Alert, Failure, HealthRecord, MeasurementProtocol, ProbeRecord
from geomcallback.history.run_history import RunHistory
from geomcallback.integrations.base import Integration
from geomcallback.integrations.compat import LateTrainerHooks, register_callback_bases
from geomcallback.integrations.registry import INTEGRATIONS
from geomcallback.integrations.session import CallbackSession
from geomcallback.monitoring.factory import validate_config


class GeomCallback(LateTrainerHooks):
    """Logs the correlation dimension beside perplexity, labels the stages of training, and warns of faults.

    Args:
        texts: Strings, token ids, paths, a data set, or a dict of these. A bare string is a path.
            Default: the trainer's evaluation data, or else the built-in prose.
        tokenizer: A tokenizer or its name. Default: the trainer's, or the `tokenizer` attribute of the module or
            the data module.
        every: "auto", or an exact number of optimizer steps between probes, whatever they cost.
        protocol: "standard", "small", or another run's directory. Default: "standard" for a run of 100 million
            tokens or more, and otherwise "small".
        documents: How many documents to measure. Default: the protocol's, as for the next two.
        tokens: The length of a document.
        context: The tokens that each prediction sees. It is capped by the model's limit and the training length.
        stride: 1 is the definition; a larger one shares windows; "auto" shares them as far as a check allows.
        max_overhead: The fraction of training time that probes and health checks may add.
        on_alert: "warn", "checkpoint", "stop", or a function of the alert.
        alerts: Maps a kind of alert to its threshold, or to False to disable it.
        health_checks: False leaves out the scheduled health checks, and so the alerts that read their trends.
        log_text: True lets logs and checkpoints quote the measured text.
        report_to: "wandb", "mlflow", "trackio", or a list. The trainer's own trackers need no mention.
        forward: A function `forward(model, input_ids)` that returns logits, or its name as "MODULE:FUNCTION",
            for a model whose call cannot be guessed.
        field: The column that holds the text, in tables and data sets.
        encoding: The encoding of text files.
        token_dtype: The dtype of a `.bin` token file, such as "uint16".
        generate: Tokens to generate from fixed prompts in each probe, to watch for loops.
        temperature: For that generation; 0 is greedy.

    Raises:
        ValueError: An option is invalid. Mistakes that depend on the model or the data raise before the first step.
    """

    def __init__(
        self,
        texts: object = None,
        *,
        tokenizer: object = None,
        every: int | Literal["auto"] = "auto",
        protocol: str | os.PathLike | None = None,
        documents: int | None = None,
        tokens: int | None = None,
        context: int | None = None,
        stride: int | Literal["auto"] = "auto",
        max_overhead: float = MonitorConfig.max_overhead,
        on_alert: AlertAction | Callable[[Alert], object] = "warn",
        alerts: Mapping[str, bool | float] | None = None,
        health_checks: bool = MonitorConfig.health_checks,
        log_text: bool = MonitorConfig.log_text,
        report_to: str | list[str] | None = None,
        forward: str | Callable[..., object] | None = None,
        field: str | None = None,
        encoding: str = MonitorConfig.encoding,
        token_dtype: str | None = None,
        generate: int = MonitorConfig.generate,
        temperature: float = MonitorConfig.temperature,
    ) -> None:
        options = {name: value for name, value in locals().items() if name != "self"}
        self.__setstate__({"session": CallbackSession(validate_config(MonitorConfig(**options)))})

    def __getstate__(self) -> dict[str, CallbackSession]:
        """Return the state without the trainer, and without the logging methods that Lightning attaches."""
        self._session.receive_from_worker_process()
        return {"session": self._session}

    def __setstate__(self, state: Mapping[str, CallbackSession]) -> None:
        register_trainers()
        self._session = state["session"]
        self._integrations: dict[type, Integration | None] = {}  # by the type of a hook's first argument

    @property
    def history(self) -> list[ProbeRecord]:
        """One record for each probe."""
        return run_history.history if (run_history := self._get_run_history()) else []

    @property
    def health_checks(self) -> list[HealthRecord]:
        """One record for each health check."""
        return run_history.health_checks if (run_history := self._get_run_history()) else []

    @property
    def alerts(self) -> list[Alert]:
        """The alerts, in the order in which they fired."""
        return run_history.alerts if (run_history := self._get_run_history()) else []

    @property
    def failures(self) -> list[Failure]:
        """The probes that could not be run."""
        return run_history.failures if (run_history := self._get_run_history()) else []

    @property
    def protocol(self) -> MeasurementProtocol | None:
        """What the curve measures. None before training."""
        return run_history.header.protocol if (run_history := self._get_run_history()) else None

    @property
    def state_key(self) -> str:
        """Distinguishes instances for Lightning."""
        return f"GeomCallback[{self._session.name}]"

    def _get_run_history(self) -> RunHistory | None:
        self._session.receive_from_worker_process()
        return self._session.run_history

    def _find_integration(self, first_argument: object) -> Integration | None:
        if type(first_argument) not in self._integrations:
            classes = (candidate for candidate in _load_integrations() if candidate.accepts(first_argument))
            integration_class = next(classes, None)
            self._integrations[type(first_argument)] = (
                integration_class(self, self._session) if integration_class else None
            )
        return self._integrations[type(first_argument)]


def register_trainers() -> None:
    """Make `GeomCallback` a subclass of the callback class of each trainer that has been imported."""
    bases = [base for integration_class in _load_integrations() for base in integration_class.callback_bases]
    register_callback_bases(GeomCallback, bases)


@cache
def _load_integrations() -> list[type[Integration]]:
    """Import the integrations, and give `GeomCallback` a method for each of their hooks."""
    classes = [resolve_name(name) for name in INTEGRATIONS]
    for name in {name for cls in classes for name in dir(cls) if name == "setup" or name.startswith("on_")}:
        setattr(GeomCallback, name, _build_hook(name))
    return classes


def _build_hook(name: str) -> Callable[..., None]:
    def hook(self: GeomCallback, first_argument: object, /, *args: object, **kwargs: object) -> None:
        if method := getattr(self._find_integration(first_argument), name, None):
            method(first_argument, *args, **kwargs)

    hook.__name__ = name
    return hook
