"""The W&B sink shares a run's rows with the user."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import wandb

from geomcallback.sinks.base import TrainerLogging
from tests.trackers.helpers import build_update, open_sink

pytestmark = pytest.mark.parametrize("tracker", ["wandb"])
HEALTH_KEY = "geom_health/held_out_loss"
HUGGINGFACE = TrainerLogging(trackers={"wandb": object()})


def write_and_wait(sink, step):
    sink.write(build_update(step))
    sink.close()


@pytest.mark.parametrize("interval", [1, 7])
@pytest.mark.parametrize(
    ("get_index", "trainer"),
    [
        pytest.param(lambda step: step, TrainerLogging(), id="steps"),
        pytest.param(lambda step: step * 4096, TrainerLogging(), id="tokens"),
        pytest.param(lambda step: step // 5, TrainerLogging(), id="epochs"),
        pytest.param(lambda step: step, HUGGINGFACE, id="steps-trainer"),
        pytest.param(lambda step: step - 1, HUGGINGFACE, id="from-zero-trainer"),
    ],
)
def test_sink_keeps_explicit_steps_of_user(get_index, trainer, interval, store):
    store.start_run()
    sink, user_steps = open_sink("wandb", trainer=trainer), range(1, 16, interval)
    write_and_wait(sink, 0)
    for step in range(1, 16):
        if step in user_steps:
            store.log({f"before{step}": step}, get_index(step))
        write_and_wait(sink, step)
        if step in user_steps:
            store.log({f"after{step}": step}, get_index(step))
    store.finish_run()
    (stored,) = store.read_runs()
    for step in user_steps:
        assert stored.scalars[f"before{step}"] == stored.scalars[f"after{step}"] == [(get_index(step), step)]
    assert stored.scalars[("train/" if trainer.trackers else "") + HEALTH_KEY] == [(step, step) for step in range(16)]


def test_sink_commits_between_sparse_trainer_rows(store):
    store.start_run()
    sink = open_sink("wandb", trainer=HUGGINGFACE)
    for step in (0, 20, 40):
        write_and_wait(sink, step)
    assert wandb.run.step == 3
    store.finish_run()
    rows = store.read_runs()[0].rows
    assert [(row["train/global_step"], row["train/" + HEALTH_KEY]) for row in rows] == [(0, 0), (20, 20), (40, 40)]


def test_sink_sends_queued_row_without_another_update(store):
    store.start_run()
    sink = open_sink("wandb")
    for step in (0, 1):
        write_and_wait(sink, step)
    for _ in range(600):
        store.log({"loss": 1})
        if wandb.run.summary.get("geom/step") == 1:
            return
        time.sleep(0.05)
    pytest.fail("the row of step 1 was never sent")


def test_sink_accepts_disabled_run(store, caplog):
    wandb.init(mode="disabled")
    sink = open_sink("wandb")
    for step in (0, 1):
        write_and_wait(sink, step)
    assert not store.read_runs() and "could not" not in caplog.text


@pytest.mark.parametrize("start", ["wandb.init()", "pass"])
@pytest.mark.trackers
def test_sink_completes_writes_at_exit(start, store):
    script = f"""
import sys, wandb
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from tests.trackers.helpers import build_update, open_sink
{start}
sink = open_sink("wandb")
for step in range(3):
    sink.write(build_update(step))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert store.read_runs()[0].scalars[HEALTH_KEY] == [(step, step) for step in range(3)]
