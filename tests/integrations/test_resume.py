"""Resumes and roll-backs, in both trainers and the plain loop."""

import math

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from geomcallback import read_history
from tests.models import build_small_tokenizer, build_tiny_model
from tests.training import (
    EVERY_2,
    INTEGRATIONS,
    SimulatedCrash,
    TrainingRun,
    build_rows,
    corrupt_head_at_step,
    find_history_file,
    get_steps,
    read_events,
    read_logged_texts,
    read_scalars,
)

pytestmark = pytest.mark.parametrize("integration", INTEGRATIONS)


def train(integration, directory, geom=EVERY_2, crash_step=None, corruption=None, **options):
    """Ten steps with a checkpoint every four, and a corrupted head from step 5."""

    def after_update(step, model):
        corrupt_head_at_step(5, corruption)(step, model)
        if step == crash_step:
            raise SimulatedCrash

    # Lightning restarts its loader on resume, so every batch is the same and nothing is random.
    model = build_tiny_model(num_hidden_layers=1)
    run = TrainingRun(
        integration, directory, geom, 10, model, after_update=after_update, save_every=4, shuffle=False, **options
    )
    run.training = run.training[:4] * 20
    if crash_step is None:
        return run.run_training()
    with pytest.raises(SimulatedCrash):
        run.run_training()
    return run


def test_resume_after_a_crash_gives_the_uninterrupted_history(integration, tmp_path, caplog):
    uninterrupted = train(integration, tmp_path / "uninterrupted")
    caplog.clear()
    directory = tmp_path / "crashed"
    train(integration, directory, crash_step=7)
    with find_history_file(directory).open("a") as file:
        file.write('{"version": 2, "type": "pro')
    assert get_steps(read_history(directory)) == [0, 2, 4, 6]
    resumed = train(integration, directory, resume=4)
    assert resumed.callback.history == uninterrupted.callback.history == read_history(directory).history
    assert [probe.tokens_seen for probe in resumed.callback.history] == [128 * step for step in range(0, 11, 2)]
    assert [(alert.kind, alert.step) for alert in resumed.callback.alerts] == [("collapse", 6)]
    assert read_scalars(directory)["geom/corr_dim"] == read_scalars(uninterrupted.directory)["geom/corr_dim"]
    assert len(read_logged_texts(directory, "geom/alerts")) == caplog.text.count("collapse alert") == 1
    assert "repeats its earlier attempt exactly, up to the collapse at step 6" in caplog.text


def test_rollback_keeps_the_abandoned_branch_and_alerts_again(integration, tmp_path, caplog):
    received = []
    geom = EVERY_2 | {"on_alert": received.append}
    first = train(integration, tmp_path, geom, corruption=math.nan)
    assert received[0].checkpoint == str(first.checkpoint(4))
    train(integration, tmp_path, geom, corruption=math.nan, resume=4)
    assert [(alert.kind, alert.since) for alert in received] == [("non_finite", 6)] * 2
    assert caplog.text.count("non_finite alert") == caplog.text.count("exactly, up to the non_finite at step") == 1
    stored = read_history(tmp_path)
    (branch,) = stored.abandoned
    assert (get_steps(stored), stored.alerts) == ([0, 2, 4, 6, 8, 10], received[1:])
    assert (get_steps(branch), branch.alerts) == ([6, 8, 10], received[:1])


def test_healthy_branch_replaces_the_abandoned_one_in_tensorboard(integration, tmp_path):
    train(integration, tmp_path, crash_step=9)
    model = build_tiny_model(num_hidden_layers=1)
    resumed = TrainingRun(integration, tmp_path, EVERY_2, 10, model, resume=4).run_training()
    assert not resumed.callback.alerts and read_history(tmp_path).abandoned[0].alerts[0].kind == "collapse"
    expected = [(probe.step, pytest.approx(probe.perplexity)) for probe in resumed.callback.history]
    assert read_scalars(tmp_path)["geom/perplexity"] == expected
    log_directory = find_history_file(tmp_path).parent
    events = EventAccumulator(str(log_directory), {"tensors": 0}).Reload().Tensors("geom/stage")
    assert [event.step for event in events] == [0, 2, 4, 6, 8, 10]
    assert (log_directory / "projector_config.pbtxt").read_text().count("tensor_name") == 4


def test_checkpoint_alone_restores_the_history(integration, tmp_path):
    original = train(integration, tmp_path / "original")
    (tmp_path / "moved").mkdir()
    original.checkpoint(8).rename(tmp_path / "moved" / original.checkpoint(8).name)
    find_history_file(original.directory).unlink()
    resumed = train(integration, tmp_path / "moved", resume=8)
    assert (resumed.callback.history, resumed.callback.alerts) == (original.callback.history, original.callback.alerts)


@pytest.mark.parametrize(
    ("geom", "options", "reason"),
    [
        ({"context": 12}, {}, "context is 12 and was 8"),
        ({}, {"evaluation": build_rows(32, 7)}, "the token ids differ"),
        ({"tokenizer": "small"}, {"evaluation": None}, "this one measures the built-in prose"),
    ],
    ids=["context", "other data", "no data"],
)
def test_changed_protocol_starts_a_new_curve_and_says_why(integration, tmp_path, caplog, geom, options, reason):
    first = train(integration, tmp_path, crash_step=5)
    old_content = find_history_file(tmp_path).read_text()
    geom = {"tokenizer": build_small_tokenizer()} if "tokenizer" in geom else geom
    resumed = train(integration, tmp_path, EVERY_2 | geom, resume=4, **options)
    assert any("protocol changed" in record.message and reason in record.message for record in caplog.records)
    assert get_steps(resumed.callback)[-3:] == [6, 8, 10] and get_steps(resumed.callback)[0] >= 4
    assert old_content in [file.read_text() for file in tmp_path.rglob("geom-history.jsonl")]
    curves = [[event.step for event in run.Scalars("geom/corr_dim")] for run in read_events(tmp_path)]
    assert curves == [get_steps(first.callback), get_steps(resumed.callback)]


def test_checkpoints_pass_between_runs_with_and_without_the_callback(integration, tmp_path):
    train(integration, tmp_path, None, crash_step=5)
    assert get_steps(train(integration, tmp_path, resume=4).callback)[-3:] == [6, 8, 10]
    assert train(integration, tmp_path, None, resume=8).last_step == 10


def test_two_instances_keep_their_own_curves_across_a_resume(integration, tmp_path):
    both = [EVERY_2, EVERY_2 | {"every": 3, "context": 12}]
    train(integration, tmp_path, both, crash_step=6)
    run = train(integration, tmp_path, both, resume=4)
    expected = [[0, 2, 4, 6, 8, 10], [0, 3, 6, 9, 10]]
    assert [get_steps(callback) for callback in run.callbacks] == expected
    assert [[event.step for event in events.Scalars("geom/corr_dim")] for events in read_events(tmp_path)] == expected
