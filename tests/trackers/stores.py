"""A user's calls to each tracker, and a reader of what its local store holds afterwards."""

import json
import re
import struct
import uuid
from collections import defaultdict
from dataclasses import dataclass, field

import mlflow
import wandb
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from wandb.proto.wandb_internal_pb2 import Record

_WANDB_BLOCK_SIZE, _WANDB_HEADER_SIZE = 32768, 7


@dataclass
class StoredRun:
    scalars: dict = field(default_factory=lambda: defaultdict(list))  # (step, value) pairs by key
    pictures: dict = field(default_factory=lambda: defaultdict(list))  # (step, path) pairs by key
    alerts: list = field(default_factory=list)  # (level, text) pairs
    config: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)
    is_finished: bool = False


def iter_wandb_records(path):
    """Yield the records of an offline run, whose file has LevelDB's log format."""
    data, offset, payload = path.read_bytes(), _WANDB_HEADER_SIZE, b""
    while offset + _WANDB_HEADER_SIZE <= len(data):
        if (remaining := -offset % _WANDB_BLOCK_SIZE) < _WANDB_HEADER_SIZE:
            offset += remaining
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        offset += _WANDB_HEADER_SIZE + length
        payload += data[offset - length : offset]
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(payload)
            payload = b""


class WandbStore:
    alert_level = "ERROR"
    write_method = (wandb.Run, "log")

    def __init__(self, directory, session_directory, monkeypatch):
        self.directory = directory
        for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(directory))

    def start_run(self):
        wandb.init()

    def get_active_run(self):
        return wandb.run

    def log(self, values, step=None):
        wandb.log(values, step=step)

    def finish_run(self):
        wandb.finish()

    def close(self):
        wandb.finish()
        wandb.teardown()

    def build_logger(self, **options):
        return WandbLogger(save_dir=self.directory, **options)

    def read_runs(self):
        return [self._read_run(path) for path in sorted(self.directory.glob("wandb/offline-run-*/*.wandb"))]

    def _read_run(self, path):
        def decode(items):
            return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

        run, step_keys = StoredRun(), {}
        for record in iter_wandb_records(path):
            match record.WhichOneof("record_type"):
                case "history":
                    run.rows.append(decode(record.history.item))
                case "metric":
                    step_keys[record.metric.name] = record.metric.step_metric
                case "config":
                    run.config |= decode(record.config.update)
                case "alert":
                    run.alerts.append((record.alert.level, record.alert.text))
                case "exit":
                    run.is_finished = True
        for row in run.rows:
            for key, value in row.items():
                if key.endswith(".path"):
                    step = row[re.match(r".*geom\d?", key)[0] + "/step"]
                    run.pictures[key.removesuffix(".path")].append((step, path.parent / "files" / value))
                else:
                    run.scalars[key].append((row[step_keys.get(key) or "_step"], value))
        return run


class MlflowStore:
    alert_level = None
    write_method = (mlflow.MlflowClient, "log_batch")

    def __init__(self, directory, session_directory, monkeypatch):
        self.directory, self.uri = directory, f"sqlite:///{session_directory}/mlflow.db"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", self.uri)
        mlflow.set_tracking_uri(self.uri)
        self.client, self.name = mlflow.MlflowClient(), uuid.uuid4().hex
        self.experiment_id = self.client.create_experiment(self.name, str(directory / "artifacts"))
        mlflow.set_experiment(self.name)

    def start_run(self):
        mlflow.start_run(run_name="user")

    def get_active_run(self):
        return mlflow.active_run()

    def log(self, values, step=None):
        mlflow.log_metrics(values, step)

    def finish_run(self):
        mlflow.end_run()

    close = finish_run

    def build_logger(self, **options):
        return MLFlowLogger(self.name, "user", self.uri, **options)

    def read_runs(self):
        mlflow.flush_async_logging()
        runs = []
        for stored in self.client.search_runs([self.experiment_id], order_by=["start_time"]):
            run_id, run = stored.info.run_id, StoredRun(config=stored.data.params)
            run.is_finished = stored.info.status == "FINISHED"
            run.alerts = [(None, text) for key, text in stored.data.tags.items() if " at step " in key]
            for key in stored.data.metrics:
                run.scalars[key] = sorted((x.step, x.value) for x in self.client.get_metric_history(run_id, key))
            for path in sorted((self.directory / "artifacts" / run_id).rglob("*.png")):
                key, _, step, *_ = path.name.split("+")
                run.pictures[key.replace("~", "/")].append((int(step), path))
            runs.append(run)
        return runs


STORES = {"wandb": WandbStore, "mlflow": MlflowStore}
