"""The TensorBoard sink and the history file under faults. These tests also cover sinks/compat.py."""

import re
import resource
import signal
from contextlib import contextmanager

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch.utils.tensorboard import SummaryWriter

from geomcallback import GeomMonitor, read_history
from geomcallback.sinks.base import SinkContext, TrainerLogging, Update
from geomcallback.sinks.registry import SINKS
from geomcallback.sinks.tensorboard import TensorBoardSink, escape_markdown
from tests.models import GruLanguageModel, generate_markov_ids
from tests.training import get_steps, read_events, read_scalars


def build_monitor(directory):
    return GeomMonitor(GruLanguageModel(), [generate_markov_ids(256)], log_dir=directory, context=8, every=1)


@contextmanager
def limit_file_size(size):
    """As on a nearly full disk, a write stores what fits and then fails."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.fixture
def shared_sink(tmp_path):
    """A trainer's writer with a layout of its own, our sink on it, and an update to write."""
    monitor = build_monitor(tmp_path / "monitor")
    record = monitor.step(0)
    monitor.close()
    writer = SummaryWriter(tmp_path / "trainer")
    writer.add_custom_scalars({"Losses": {"all": ["Multiline", ["loss"]]}})
    context = SinkContext(
        directory=str(tmp_path / "trainer"),
        run_history=read_history(tmp_path / "monitor"),
        trainer=TrainerLogging(event_writer=writer),
    )
    return writer, TensorBoardSink(context), lambda step: Update(step=step, probe=record)


@given(st.text("ab \n\r\t\x0c`*_#<>[]()!|:-/"))
@example("a\n\n```\n# Title\n![x](y) <b>bold</b>\n\n[a]: b")
def test_escape_markdown_keeps_text_as_text(text):
    assert set(re.findall(r"</?(\w+)", markdown_to_safe_html(escape_markdown(text)))) <= {"pre", "code"}


def test_full_disk_costs_no_history_and_no_scalar(tmp_path, caplog):
    monitor = build_monitor(tmp_path)
    monitor.step(1)
    with limit_file_size((tmp_path / "geom-history.jsonl").stat().st_size + 100):
        monitor.step(2), monitor.step(3)
    monitor.step(4)
    monitor.close()
    assert caplog.text.count("could not write the history, and training continues") == 1
    assert get_steps(read_history(tmp_path)) == [0, 1, 2, 3, 4] and "truncated" not in caplog.text
    assert [step for step, _ in read_scalars(tmp_path)["geom_band/lower"]] == [0, 1, 2, 3, 4]


def test_full_disk_leaves_the_trainers_writer_working(tmp_path, shared_sink):
    writer, sink, build_update = shared_sink
    (path,) = (tmp_path / "trainer").glob("events.*")
    with limit_file_size(path.stat().st_size + 100):
        with pytest.raises(OSError, match="too large"):
            sink.write(build_update(1))
        sink.close()
    writer.add_scalar("loss", 1.0, 2)
    sink.write(build_update(2))
    writer.close()
    sink.write(build_update(3))
    sink.close()
    logged = read_scalars(tmp_path / "trainer")
    assert logged["loss"] == [(2, 1.0)] and [step for step, _ in logged["geom/stage"]] == [1, 2, 3]
    assert list((tmp_path / "trainer").glob("events.*")) == [path]


def test_layout_includes_the_users_categories(tmp_path, shared_sink):
    shared_sink[0].close()
    last_event = read_events(tmp_path / "trainer")[0].Tensors("custom_scalars__config__")[-1]
    titles = [category.title for category in Layout.FromString(last_event.tensor_proto.string_val[0]).category]
    assert titles[0] == "Losses" and any("Geometry" in title for title in titles)


def test_resume_restores_events_that_a_kill_prevented(tmp_path, monkeypatch):
    killed = build_monitor(tmp_path)
    killed.step(1)
    with monkeypatch.context() as patch:
        patch.delitem(SINKS, "tensorboard")
        killed.step(2)
    resumed = build_monitor(tmp_path)
    resumed.load_state_dict(killed.state_dict())
    resumed.step(3)
    assert [step for step, _ in read_scalars(tmp_path)["geom/corr_dim"]] == [0, 1, 2, 3]


class FailingSink:
    def __init__(self, context):
        pass

    def write(self, update):
        raise RuntimeError("the backend is down")

    close = write


def test_failing_sink_costs_no_other(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("geomcallback.sinks.output.SINKS", {"failing": "", **SINKS})
    monkeypatch.setitem(SINKS, "failing", f"{__name__}:FailingSink")
    monitor = build_monitor(tmp_path)
    monitor.step(1), monitor.close()
    assert caplog.text.count("could not log to failing, and training continues: RuntimeError") == 1
    assert [step for step, _ in read_scalars(tmp_path)["geom/corr_dim"]] == get_steps(read_history(tmp_path)) == [0, 1]
