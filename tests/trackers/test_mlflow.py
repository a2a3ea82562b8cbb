"""What is particular to the MLflow sink."""

import os
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import mlflow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name

from geomcallback.sinks.trackers.mlflow import _sanitize_key
from tests.trackers.helpers import build_update, open_sink


@given(st.text("a./*é :[", max_size=8) | st.text(max_size=20))
def test_sanitize_key_returns_valid_metric_name(set_name):
    key = _sanitize_key(f"geom_sets/{set_name}/corr_dim")
    _validate_metric_name(key)
    assert key.endswith("corr_dim")


@pytest.mark.parametrize("tracker", ["mlflow"])
def test_sink_joins_run_named_in_environment(store, monkeypatch):
    run_id = store.client.create_run(store.experiment_id).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    sink = open_sink("mlflow")
    sink.write(build_update(1))
    sink.close()
    (stored,) = store.read_runs()
    assert stored.scalars["geom_health/held_out_loss"] == [(1, 1)]
    assert not stored.is_finished and os.environ["MLFLOW_RUN_ID"] == run_id


@pytest.mark.parametrize("tracker", ["mlflow"])
def test_sink_retries_without_global_generator(store, monkeypatch, caplog):
    paths = []

    class UnavailableHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            paths.append(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(503)

        do_GET = do_POST

    for name, value in {"MAX_RETRIES": "3", "BACKOFF_FACTOR": "0", "BACKOFF_JITTER": "0.01"}.items():
        monkeypatch.setenv(f"MLFLOW_HTTP_REQUEST_{name}", value)
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), UnavailableHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        mlflow.set_tracking_uri(f"http://127.0.0.1:{server.server_port}")
        expected_state, sink = random.getstate(), open_sink("mlflow")
        sink.write(build_update(1))
        sink.close()
        server.shutdown()
    assert len(paths) >= 4 and "could not log to mlflow" in caplog.text
    assert random.getstate() == expected_state
