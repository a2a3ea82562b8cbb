import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from geomcallback import GeomCallback, read_history
from geomcallback.checkpoints import watch
from tests.cli.helpers import SIZES, run_command, write_id_file
from tests.models import GruLanguageModel, build_tiny_model, generate_markov_ids

ROOT = Path(__file__).parents[2]


class FakeClock:
    """Runs each action when a sleep passes its time."""

    def __init__(self):
        self.now, self.actions = 0.0, {}

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        for due_time in sorted(key for key in self.actions if key <= self.now):
            self.actions.pop(due_time)()


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(watch, "time", clock := FakeClock())
    return clock


def read_steps(run):
    return [record.step for record in read_history(run / "geom-sweep").history]


def test_watch_waits_retries_and_stops_on_alert(trained, tmp_path, clock, caplog):
    run = tmp_path / "run"

    def copy_checkpoint(step, size=None):
        path = shutil.copytree(trained.checkpoint(step), run / f"checkpoint-{step}", dirs_exist_ok=True)
        (path / "model.safetensors").write_bytes((path / "model.safetensors").read_bytes()[:size])

    clock.actions = {
        20: lambda: copy_checkpoint(2, size=999),
        30: lambda: copy_checkpoint(4),
        70: lambda: copy_checkpoint(2),
        100: lambda: shutil.rmtree(run / "checkpoint-2"),
        110: lambda: copy_checkpoint(6),
        200: lambda: copy_checkpoint(8),
    }
    assert run_command("watch", run, *SIZES, "--poll=5", "--idle-timeout=500", "--fail-on-alert") == 3
    assert read_steps(run) == [2, 4, 6] and list(clock.actions) == [200]
    assert caplog.text.count("will try again") == 1
    (alert,) = read_history(run / "geom-sweep").alerts
    assert (alert.kind, alert.step, alert.checkpoint) == ("collapse", 6, str(run / "checkpoint-4"))
    assert run_command("watch", run, *SIZES, "--poll=5", "--idle-timeout=500") == 0
    assert read_steps(run) == [2, 4, 6, 8]


def test_watch_without_checkpoints_ends_on_idle_timeout(tmp_path, clock, caplog):
    assert run_command("watch", tmp_path / "absent", "--poll=7", "--idle-timeout=30") == 0
    assert clock.now == 30 and "found no checkpoints" in caplog.text and not (tmp_path / "absent").exists()


def load_scaled_model(path):
    """Accepts any partial file, so only its changes show that it is incomplete."""
    model, content = GruLanguageModel(), path.read_text()
    if content == "append while loading":
        path.write_text("1")
    model.head.weight.data *= len(content)
    return model


@pytest.mark.parametrize("idle_timeout", [20, 500])
def test_watch_measures_no_changing_checkpoint_and_passes_broken_one(tmp_path, clock, idle_timeout):
    (tmp_path / "ckpt_1.pt").write_text("append while loading")
    (tmp_path / "ckpt_3.pt").write_bytes(b"\xff")
    clock.actions = {
        second: lambda second=second: (tmp_path / "ckpt_2.pt").write_text("1" * (10 - second))
        for second in range(1, 10)
    }
    clock.actions[10] = lambda: (tmp_path / "ckpt_4.pt").write_text("1")
    options = [f"--loader={__name__}:load_scaled_model", "--poll=1", f"--idle-timeout={idle_timeout}", *SIZES]
    assert run_command("watch", tmp_path, write_id_file(tmp_path), *options) == 0
    history = read_history(tmp_path / "geom-sweep").history
    assert read_steps(tmp_path) == [1, 2, 4] and len({record.perplexity for record in history}) == 1


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_measured(run, step):
    path = run / "geom-sweep/geom-history.jsonl"
    return path.exists() and path.read_text().endswith("\n") and step in read_steps(run)


def train_beside_watch(run):
    class Pacer(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **kwargs):
            if state.global_step == 8:
                model.lm_head.weight.data *= 300

        def on_save(self, args, state, control, **kwargs):
            if state.global_step < 10:  # else rotation outruns the watcher
                wait_until(lambda: is_measured(run, state.global_step))

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.tensor(generate_markov_ids(3200, 1)).view(-1, 32)]
    arguments = TrainingArguments(run, max_steps=12, save_steps=2, save_total_limit=3, logging_steps=1, use_cpu=True)
    callback = GeomCallback(run.parent / "ids.jsonl", tokens=256, context=16, documents=2, every=2)
    Trainer(build_tiny_model(), arguments, train_dataset=rows, callbacks=[callback, Pacer()]).train()


@pytest.mark.slow
def test_watch_follows_training_process_and_resumes_after_kill(tmp_path):
    run, processes = tmp_path / "run", []

    def start_process(*arguments):
        processes.append(subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT))
        return processes[-1]

    command = ["geomcallback", "watch", run, write_id_file(tmp_path), "--poll=0.2", "--fail-on-alert"]
    try:
        watcher, trainer = start_process(*command), start_process(__name__, run)
        wait_until(lambda: is_measured(run, 4))
        watcher.send_signal(signal.SIGKILL)
        assert start_process(*command).wait(180) == 3 and trainer.wait(180) == 0
    finally:
        for process in processes:
            process.kill()
    watched, live = read_history(run / "geom-sweep"), read_history(run / "geom")
    assert read_steps(run) == [2, 4, 6, 8, 10] and not (run / "checkpoint-2").exists()
    expected = [record.perplexity for record in live.history[1:6]]
    assert [record.perplexity for record in watched.history] == pytest.approx(expected)
    critical_alerts = [[(a.kind, a.step) for a in item.alerts if a.severity == "critical"] for item in (watched, live)]
    assert critical_alerts[0] == critical_alerts[1] == [("collapse", 10)]


if __name__ == "__main__":
    train_beside_watch(Path(sys.argv[1]))
