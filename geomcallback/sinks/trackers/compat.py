"""The private attributes of the trackers that we use or patch. tests/trackers/ fails if one of them changes."""

import random
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import trackio
    import wandb
    from lightning.pytorch.loggers import WandbLogger

_MLFLOW_MODULES_WITH_RANDOM_DRAWS = (
    "urllib3.util.retry",
    "mlflow.utils.rest_utils",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.telemetry.client",
)


def get_lightning_key_prefix(logger: "WandbLogger") -> str:
    """Return what `logger` puts before each key. It has no public attribute for its `prefix` argument."""
    return logger._prefix + logger.LOGGER_JOIN_CHAR if logger._prefix else ""


def add_wandb_finish_hook(run: "wandb.Run", hook: Callable[[], None]) -> None:
    """Call `hook` when `run` is being finished and still accepts rows. W&B has no public hook."""
    from wandb.sdk.wandb_run import TeardownHook, TeardownStage

    run._teardown_hooks.append(TeardownHook(hook, TeardownStage.EARLY))


def add_trackio_finish_hook(run: "trackio.Run", hook: Callable[[], None]) -> None:
    """Call `hook` before `run` is finished, after which it sends nothing to its server. trackio has no hooks."""
    finish = run.finish

    def finish_after_hook() -> None:
        hook()
        finish()

    run.finish = finish_after_hook


def extend_trackio_config(run: "trackio.Run", values: dict[str, object]) -> None:
    """Add `values` to the config, and to its copies in queued rows: of one batch, trackio stores only the first."""
    run.config.update(values)
    with run._queue_lock:
        for entry in run._queued_logs:
            if entry["config"]:
                entry["config"].update(values)


class TrackioRunView:
    """Logs to a trackio run, and keeps the two attributes that `Run.log` assigns to.

    `Run.log(step=n)` advances the run's step counter, which would move the user's next row without a `step` to
    n + 1. It also sends the config only with the first row, which may precede the protocol.
    """

    def __init__(self, run: "trackio.Run") -> None:
        self._run = run
        self._next_step = 0
        self._config_logged = False

    def __getattr__(self, name: str) -> object:
        return getattr(self._run, name)

    def log(self, metrics: dict[str, object], step: int) -> None:
        """Log one row at `step`."""
        type(self._run).log(self, metrics, step)


def get_mlflow_experiment_id() -> str:
    """Return the experiment that `mlflow.start_run` would use. That function also makes its run the active one."""
    from mlflow.tracking.fluent import _get_experiment_id

    return _get_experiment_id()


def isolate_mlflow_random_draws() -> None:
    """Give the imported modules that draw MLflow's retry jitter and telemetry sample a private generator.

    They use Python's global one. On a background thread that would change the numbers that training draws.
    """
    for module in map(sys.modules.get, _MLFLOW_MODULES_WITH_RANDOM_DRAWS):
        if getattr(module, "random", None) is random:
            vars(module)["random"] = random.Random()
