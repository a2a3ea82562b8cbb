"""What holds for every tracker, with its real client."""

import random
import threading

import pytest
from transformers import TrainerCallback

from geomcallback import read_history
from geomcallback.data.documents import BUILTIN_TEXT_DIRECTORY
from geomcallback.history.records import Alert
from tests.cli.helpers import SIZES, run_command, write_id_file
from tests.models import build_small_tokenizer, build_tiny_model
from tests.trackers.helpers import TRACKERS, assert_pictures_match, assert_scalars_match, build_update, open_sink
from tests.training import EVERY_2, TrainingRun, assert_same_training, corrupt_head_at_step

each_tracker = pytest.mark.parametrize("tracker", TRACKERS)
HEALTH_KEY = "geom_health/held_out_loss"


def assert_run_is_complete(store, stored, monitor, prefix="geom"):
    assert_scalars_match(stored, monitor, prefix)
    assert_pictures_match(stored, monitor, prefix)
    assert [alert.severity for alert in monitor.alerts] == ["critical"]
    assert stored.alerts == [(store.alert_level, str(monitor.alerts[0]))]
    assert stored.config["geom_protocol/digest"] == monitor.protocol.digest
    assert int(stored.config["geom_protocol/context"]) == EVERY_2["context"]


def run_failing_training(integration, directory, callback_options, **options):
    """Train with weights that become NaN in the last step."""
    corrupt_head = corrupt_head_at_step(6, float("nan"))
    return TrainingRun(integration, directory, callback_options, after_update=corrupt_head, **options).run_training()


@pytest.mark.parametrize("is_named", [pytest.param(False, marks=pytest.mark.trackers), True])
@pytest.mark.parametrize(
    ("integration", "tracker", "prefix"),
    [
        ("huggingface", "wandb", "train/geom"),
        ("huggingface", "mlflow", "geom"),
        ("huggingface", "trackio", "train/geom"),
        ("lightning.pytorch", "wandb", "geom"),
        ("lightning.pytorch", "mlflow", "geom"),
    ],
)
def test_sink_logs_once_to_trainer_run(integration, tracker, prefix, is_named, store, tmp_path, caplog):
    options = {"report_to": tracker} if integration == "huggingface" else {"logger": store.build_logger()}
    callback_options = EVERY_2 | {"report_to": tracker if is_named else None}
    run = run_failing_training(integration, tmp_path, callback_options, options=options)
    store.finish_run()
    (stored,) = store.read_runs()
    assert_run_is_complete(store, stored, run.callback, prefix)
    assert len([key for key in stored.scalars if key.endswith("geom/perplexity")]) == 1
    if integration == "huggingface":
        first_index = 1 if tracker == "mlflow" else 0  # the others count the Trainer's rows
        assert stored.scalars[prefix.replace("geom", "loss")] == list(enumerate(run.losses, first_index))
    assert "could not" not in caplog.text


@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
@pytest.mark.trackers
def test_sink_keeps_lightning_logger_prefix(tracker, store, tmp_path):
    options = {"logger": store.build_logger(prefix="a")}
    run = TrainingRun("lightning.pytorch", tmp_path, EVERY_2, 2, options=options).run_training()
    store.finish_run()
    assert_scalars_match(store.read_runs()[0], run.callback, "a-geom")


@each_tracker
@pytest.mark.parametrize("integration", ["loop", pytest.param("huggingface", marks=pytest.mark.trackers)])
def test_sink_starts_and_finishes_own_run(integration, tracker, store, tmp_path):
    run = run_failing_training(integration, tmp_path, EVERY_2 | {"report_to": [tracker]})
    (stored,) = store.read_runs()
    assert stored.is_finished and store.get_active_run() is None
    assert_run_is_complete(store, stored, run.callback)


@each_tracker
def test_sink_joins_active_run_and_leaves_it_open(tracker, store, tmp_path):
    store.start_run()
    store.log({"before": 1.0}, 0)  # trackio sends the config with this row
    run = run_failing_training("loop", tmp_path, EVERY_2 | {"report_to": tracker})
    assert store.get_active_run() is not None and not store.read_runs()[0].is_finished
    store.log({"after": 2.0}, 1)
    store.finish_run()
    (stored,) = store.read_runs()
    assert_run_is_complete(store, stored, run.callback)
    assert (stored.scalars["before"], stored.scalars["after"]) == ([(0, 1.0)], [(1, 2.0)])


@each_tracker
@pytest.mark.trackers
def test_sink_ignores_active_run_unless_named(tracker, store, tmp_path):
    store.start_run()
    store.log({"loss": 1.0}, 0)
    TrainingRun("loop", tmp_path, EVERY_2, 1).run_training()
    store.finish_run()
    (stored,) = store.read_runs()
    assert not [key for key in (*stored.scalars, *stored.config) if key.startswith("geom")]


@each_tracker
def test_sink_separates_two_monitors(tracker, store, tmp_path):
    store.start_run()
    options = [EVERY_2 | {"report_to": tracker, "context": context} for context in (8, 4)]
    first, second = TrainingRun("loop", tmp_path, options, 4).run_training().callbacks
    store.finish_run()
    (stored,) = store.read_runs()
    assert_scalars_match(stored, first)
    assert_scalars_match(stored, second, "geom2")
    assert [int(stored.config[f"{prefix}_protocol/context"]) for prefix in ("geom", "geom2")] == [8, 4]


@each_tracker
def test_sink_never_changes_stored_protocol(tracker, store, caplog):
    store.start_run()
    for step, digest in enumerate(["first", "second", "first", "second"]):
        sink = open_sink(tracker, digest)
        sink.write(build_update(step))
        sink.close()
    store.finish_run()
    (stored,) = store.read_runs()
    digests = {key: value for key, value in stored.config.items() if key.endswith("/digest")}
    assert digests == {"geom_protocol/digest": "first", "geom_protocol2/digest": "second"}
    assert stored.scalars[HEALTH_KEY] == [(step, step) for step in range(4)]
    assert "could not" not in caplog.text


@each_tracker
@pytest.mark.trackers
def test_sink_gives_resumed_own_run_whole_curve(tracker, store, tmp_path):
    options = EVERY_2 | {"report_to": tracker}
    TrainingRun("loop", tmp_path, options, 4, save_every=2).run_training()
    resumed = TrainingRun("loop", tmp_path, options, 6, resume=2).run_training()
    stored = max(store.read_runs(), key=lambda run: len(run.scalars["geom/perplexity"]))
    assert [step for step, _ in stored.scalars["geom/perplexity"]] == [0, 2, 4, 6]
    assert_scalars_match(stored, resumed.callback)


@pytest.mark.parametrize(("tracker", "level"), [("wandb", "WARN"), ("trackio", "warn")])
def test_sink_maps_warning_severity_and_writes_after_close(tracker, level, store):
    sink, alert = open_sink(tracker), Alert(kind="regression", step=1, since=1, message="Worse.", severity="warning")
    sink.close()
    sink.write(build_update(1, alerts=(alert,)))
    sink.close()
    assert store.read_runs()[0].alerts == [(level, str(alert))]


@each_tracker
def test_sink_never_blocks_training(tracker, store, tmp_path, monkeypatch):
    """The client blocks until the last step, so training that waited for it would not get there."""
    has_finished, wait_results, write = threading.Event(), [], getattr(*store.write_method)

    def write_when_finished(*args, **kwargs):
        wait_results.append(has_finished.wait(30))
        return write(*args, **kwargs)

    def release_client(step, model):
        if step == 6:
            has_finished.set()

    monkeypatch.setattr(*store.write_method, write_when_finished)
    options = EVERY_2 | {"report_to": tracker}
    run = TrainingRun("loop", tmp_path / "a", options, after_update=release_client).run_training()
    assert wait_results and all(wait_results)
    assert_scalars_match(store.read_runs()[0], run.callback)
    assert_same_training(run, TrainingRun("loop", tmp_path / "b").run_training())


@each_tracker
def test_sink_failure_is_logged_once_and_recovers(tracker, store, monkeypatch, caplog):
    def fail(*args, **kwargs):
        raise ConnectionError("the server is down")

    store.start_run()
    sink = open_sink(tracker)
    with monkeypatch.context() as patch:
        patch.setattr(*store.write_method, fail)
        for step in (1, 2):
            sink.write(build_update(step))
        sink.close()
    assert caplog.text.count(f"could not log to {tracker}, and training continues: ConnectionError") == 1
    sink.write(build_update(3))
    sink.close()
    store.finish_run()
    (stored,) = store.read_runs()
    assert stored.scalars[HEALTH_KEY][-1] == (3, 3) and stored.config["geom_protocol/digest"] == "abc"


@each_tracker
def test_sink_completes_writes_when_run_is_finished_first(tracker, store, monkeypatch):
    is_finishing, write = threading.Event(), getattr(*store.write_method)

    def write_late(*args, **kwargs):
        is_finishing.wait(30)
        threading.Event().wait(0.05)
        return write(*args, **kwargs)

    monkeypatch.setattr(*store.write_method, write_late)
    store.start_run()
    sink = open_sink(tracker)
    for step in range(3):
        sink.write(build_update(step))
    is_finishing.set()
    store.finish_run()
    if tracker == "mlflow":  # the others accept nothing once they are finished
        sink.close()
    assert store.read_runs()[0].scalars[HEALTH_KEY] == [(step, step) for step in range(3)]


@pytest.mark.parametrize("tracker", ["wandb", "trackio"])
def test_sink_keeps_implicit_steps_of_user(tracker, store):
    store.start_run()
    sink = open_sink(tracker)
    for step in (10, 20, 30):
        sink.write(build_update(step))
        sink.close()
        store.log({"loss": step})
    store.finish_run()
    (stored,) = store.read_runs()
    assert stored.scalars["loss"] == [(0, 10), (1, 20), (2, 30)]
    assert stored.scalars[HEALTH_KEY] == [(10, 10), (20, 20), (30, 30)]


@each_tracker
def test_sink_sends_no_text(tracker, store, tmp_path):
    text = next(BUILTIN_TEXT_DIRECTORY.glob("1-*")).read_text()
    options = EVERY_2 | {"report_to": tracker, "texts": [text], "documents": 1, "generate": 64}
    run = TrainingRun("loop", tmp_path, options, 1, tokenizer=build_small_tokenizer()).run_training()
    (stored,) = store.read_runs()
    assert_scalars_match(stored, run.callback)
    phrases = {text[start : start + 12] for start in range(1000)}
    assert not [phrase for phrase in phrases if phrase in repr(stored)]


@each_tracker
@pytest.mark.trackers
def test_sink_keeps_trainer_bit_identical(tracker, store, tmp_path):
    class SeedCallback(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            random.seed(0)  # MLflow draws a run's name

    options = {"options": {"report_to": tracker}, "others": [SeedCallback()]}
    expected = TrainingRun("huggingface", tmp_path / "a", **options).run_training()
    store.finish_run()
    assert_same_training(TrainingRun("huggingface", tmp_path / "b", EVERY_2, **options).run_training(), expected)


@each_tracker
@pytest.mark.parametrize("command", [["sweep"], ["watch", "--idle-timeout=0.1", "--poll=0.1"]])
@pytest.mark.trackers
def test_command_reports_to_own_run(command, tracker, store, tmp_path):
    for step in (5, 10):
        build_tiny_model(seed=step).save_pretrained(tmp_path / f"run/checkpoint-{step}")
    options = [*SIZES, write_id_file(tmp_path), f"--report-to={tracker}"]
    assert run_command(*command, tmp_path / "run", *options) == 0
    (stored,) = store.read_runs()
    assert stored.is_finished and [step for step, _ in stored.scalars["geom/perplexity"]] == [5, 10]
    assert_scalars_match(stored, read_history(tmp_path / "run"))
