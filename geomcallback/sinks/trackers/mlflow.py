"""The MLflow sink."""

import os
import posixpath
import re
import time
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, cast

import mlflow
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from PIL import Image

from geomcallback.history.records import Alert
from geomcallback.sinks.base import SinkContext
from geomcallback.sinks.trackers import compat
from geomcallback.sinks.trackers.base import TrackerSink

if TYPE_CHECKING:
    from lightning.pytorch.loggers import MLFlowLogger

_INVALID_KEY_CHARACTER = re.compile(r"[^0-9A-Za-z_\-. :/]")


class MlflowSink(TrackerSink[str]):
    """Logs by run id, which works on any thread and after the run has ended. MLflow has no alerts, so they are tags."""

    name = "mlflow"

    def __init__(self, context: SinkContext) -> None:
        source = context.trainer.trackers.get(self.name)
        self._logger = cast("MLFlowLogger", source) if hasattr(source, "log_metrics") else None  # Lightning's
        if self._logger:
            run_id = self._logger.run_id
        else:
            run_id = run.info.run_id if (run := mlflow.active_run()) else os.environ.get("MLFLOW_RUN_ID")
        super().__init__(context, run_id, run_id)
        self._tracking_uri = mlflow.get_tracking_uri()

    def start_run(self, name: str) -> str:
        return self._client.create_run(compat.get_mlflow_experiment_id(), run_name=name).info.run_id

    def finish_run(self, run: str) -> None:
        self._client.set_terminated(run)

    def read_config(self, run: str) -> Mapping[str, object]:
        return self._client.get_run(run).data.params

    def extend_config(self, run: str, values: dict[str, object]) -> None:
        self._client.log_batch(run, params=[Param(key, str(value)) for key, value in values.items()], synchronous=True)

    def log_alert(self, run: str, title: str, alert: Alert) -> None:
        self._client.set_tag(run, title, str(alert), synchronous=True)

    def log_values(self, run: str, step: int, scalars: dict[str, float], pictures: dict[str, Image.Image]) -> None:
        if self._logger:  # it adds its prefix, and has its own rule for invalid characters
            self._logger.log_metrics(scalars, step)
        else:
            timestamp = int(time.time() * 1000)
            metrics = [Metric(_sanitize_key(key), value, timestamp, step) for key, value in scalars.items()]
            self._client.log_batch(run, metrics, synchronous=True)
        for key, picture in pictures.items():
            self._client.log_image(run, picture, key=key, step=step, synchronous=True)

    @cached_property
    def _client(self) -> MlflowClient:
        """Opening a store may take seconds, so this is first read on the background thread."""
        client = self._logger.experiment if self._logger else MlflowClient(self._tracking_uri)
        compat.isolate_mlflow_random_draws()
        return client


def _sanitize_key(key: str) -> str:
    """MLflow rejects a whole batch for one invalid key, and the name of a set of texts can be any string."""
    return posixpath.normpath(_INVALID_KEY_CHARACTER.sub("_", key))
