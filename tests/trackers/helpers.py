"""Runs and assertions that the tracker tests share."""

from collections import defaultdict

from PIL import Image

from geomcallback.history.records import Header, HealthRecord, MeasurementProtocol
from geomcallback.history.run_history import RunHistory
from geomcallback.sinks.base import SinkContext, Update
from geomcallback.sinks.registry import load_sink_factory

TRACKERS = ["wandb", "mlflow", "trackio"]


def open_sink(tracker, digest="abc", **options):
    protocol = MeasurementProtocol(documents=1, tokens=64, context=8, digest=digest, lengths=(64,), joined=False)
    run_history = RunHistory(Header(curve="curve", protocol=protocol, vocabulary=100))
    context = SinkContext(directory="runs/geom", run_history=run_history, report_to=(tracker,), **options)
    return load_sink_factory(tracker)(context)


def build_update(step, **options):
    """Return an update whose held-out loss equals its step."""
    return Update(step=step, health=HealthRecord(step=step, held_out_loss=step), **options)


def assert_scalars_match(stored, monitor, prefix="geom"):
    """Assert that `stored` has each of the monitor's scalars once, at its step."""
    expected = defaultdict(dict)
    for record in (*monitor.health_checks, *monitor.history):
        for tag, value in record.scalars.items():
            expected[prefix + tag.removeprefix("geom")][record.step] = value
    assert expected[f"{prefix}/perplexity"]
    assert {key: stored.scalars[key] for key in expected} == {
        key: sorted(values.items()) for key, values in expected.items()
    }


def assert_pictures_match(stored, monitor, prefix="geom"):
    integrals, plots = stored.pictures[f"{prefix}/correlation_integral"], stored.pictures[f"{prefix}_recurrences/plot"]
    assert sorted(step for step, _ in integrals) == [record.step for record in monitor.history if record.integral]
    assert integrals and plots
    for _, path in (*integrals, *plots):
        with Image.open(path) as picture:
            assert picture.convert("L").getextrema()[0] < 128
