"""Every tracker writes to a local store, with its telemetry and network use switched off."""

import os
import tempfile
from importlib import import_module
from importlib.util import find_spec

import huggingface_hub.constants
import pytest

_TRACKIO_DIRECTORY = tempfile.TemporaryDirectory(prefix="trackio-")
os.environ.update(  # the libraries read some of these when they are imported
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_CONSOLE="off",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    TRACKIO_DIR=_TRACKIO_DIRECTORY.name,
    TRACKIO_RECORD_PROVENANCE="0",
)
for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL", "MLFLOW_RUN_ID", "WANDB_RUN_ID"):
    os.environ.pop(name, None)


def pytest_runtest_setup(item):
    if "trackio" in item.name and not find_spec("trackio"):
        pytest.skip("needs trackio: run scripts/test trackers")


@pytest.fixture
def store(tracker, tmp_path, tmp_path_factory, monkeypatch):
    """The local store of the tracker that the test's `tracker` parameter names."""
    from tests.trackers.stores import STORES

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    store_class = STORES.get(tracker) or import_module("tests.trackers.trackio_store").TrackioStore
    store = store_class(tmp_path, tmp_path_factory.getbasetemp(), monkeypatch)
    yield store
    store.close()
