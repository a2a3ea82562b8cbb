import sys

import pytest

from geomcallback import GeomCallback, GeomMonitor
from tests.models import build_tiny_model
from tests.trackers.helpers import TRACKERS
from tests.training import EVERY_2, TrainingRun


@pytest.fixture
def hide_libraries(monkeypatch):
    for name in TRACKERS:
        monkeypatch.setitem(sys.modules, name, None)
        monkeypatch.delitem(sys.modules, f"geomcallback.sinks.trackers.{name}", raising=False)
    import geomcallback.sinks.trackers as package

    for name in TRACKERS:
        monkeypatch.delattr(package, name, raising=False)


@pytest.mark.parametrize("name", TRACKERS)
def test_missing_library_fails_at_construction(name, hide_libraries):
    with pytest.raises(ImportError, match=f"pip install {name}"):
        GeomCallback(report_to=name)
    with pytest.raises(ImportError, match=f"pip install {name}"):
        GeomMonitor(build_tiny_model(), report_to=[name])


def test_unused_library_is_not_imported(hide_libraries, tmp_path, caplog):
    assert TrainingRun("loop", tmp_path, EVERY_2, 1).run_training().callback.history
    assert "could not" not in caplog.text


def test_unknown_name_lists_trackers():
    with pytest.raises(ValueError, match=r"'mlflow'.*'trackio'.*'wandb'.*got 'comet'"):
        GeomCallback(report_to="comet")
