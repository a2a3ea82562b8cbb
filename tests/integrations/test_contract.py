"""What holds for both trainers and for the plain loop."""

import json
import math
import random

import numpy as np
import pytest
import torch

from geomcallback import TextError, measure, read_history
from tests.models import build_small_tokenizer, build_tiny_model, generate_markov_ids
from tests.training import (
    EVERY_2,
    INTEGRATIONS,
    LENGTH,
    SMALL,
    TrainingRun,
    assert_same_training,
    build_rows,
    corrupt_head_at_step,
    find_history_file,
    get_steps,
    read_events,
    read_logged_texts,
    read_scalars,
)

pytestmark = pytest.mark.parametrize("integration", INTEGRATIONS)


def test_callback_without_arguments_logs_every_signal(integration, tmp_path, caplog):
    run = TrainingRun(integration, tmp_path, {}, steps=130, model=build_tiny_model(num_hidden_layers=1)).run_training()
    callback, logged = run.callback, read_scalars(tmp_path)
    steps = get_steps(callback)
    assert steps == [0, 1, 2, 4, 8, 16, 32, 65, 98, 130] and not callback.alerts
    for name in ("corr_dim", "perplexity", "repetition_accuracy"):
        assert logged[f"geom/{name}"] == [
            (probe.step, pytest.approx(getattr(probe, name))) for probe in callback.history
        ]
    assert [step for step, _ in logged["geom/stage"]] == steps
    assert logged["geom_probe/tokens_seen"] == [(step, step * run.batch * LENGTH) for step in steps]
    assert {"geom_spectrum/hidden_rank", "geom_spectrum/head_rank", "geom_fractal/hurst"} <= set(logged)
    assert [image.step for image in read_events(tmp_path)[0].Images("geom/correlation_integral")] == steps
    assert len(list(tmp_path.rglob("tensors.tsv"))) == 4

    checks = [check for check in callback.health_checks if check.is_scheduled]
    assert [check.step for check in checks] == [*range(0, 130, 20), 130]
    assert checks[1].training_loss == pytest.approx(np.mean(run.losses[:20]), rel=1e-3) and checks[1].grad_norm > 0
    for name in ("max_attention_logit", "attention_entropy", "mean_logit", "held_out_loss"):
        assert len(logged[f"geom_health/{name}"]) == len(callback.health_checks)
    assert {value for _, value in logged["geom/alert"]} == {0}

    stored_lines = find_history_file(tmp_path).read_text().splitlines()
    assert read_history(tmp_path).lines == stored_lines
    assert {json.loads(line)["version"] for line in stored_lines} == {2}
    first_line, *_, last_line = [record.message for record in caplog.records if record.name == "geomcallback"]
    assert "context 32" in first_line and "10 probes" in first_line and "%" in first_line
    assert "finished at step 130" in last_line and "no alerts" in last_line


def test_first_and_last_probe_measure_those_weights(integration, tmp_path):
    texts = [generate_markov_ids(256, 5), generate_markov_ids(256, 6)]
    run = TrainingRun(integration, tmp_path, {"texts": texts, "context": 8, "every": 4}).run_training()
    assert get_steps(run.callback) == [0, 4, 6]
    device = "cuda" if torch.cuda.is_available() and integration != "loop" else "cpu"  # trainers take any GPU
    for probe, model in ((run.callback.history[0], build_tiny_model()), (run.callback.history[-1], run.model)):
        expected = measure(model.to(device), texts, context=8)
        assert (probe.corr_dim, probe.perplexity) == pytest.approx((expected.corr_dim, expected.perplexity))


class RandomizedDataset(list):
    def __getitem__(self, index):
        random.random(), np.random.rand(), torch.rand(1)
        return super().__getitem__(index)


def test_training_is_bit_identical(integration, tmp_path):
    def train(geom):
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        model = build_tiny_model(attention_dropout=0.2, rope_parameters=rope)
        mlp = model.model.layers[0].mlp
        mlp.register_buffer("calls", torch.zeros(()))
        mlp.register_forward_hook(lambda module, _, out: out * (1 + 0.01 * module.calls.add_(1).item()))
        run = TrainingRun(integration, tmp_path / str(bool(geom)), geom, 4, model)
        run.evaluation = RandomizedDataset(run.evaluation)
        return run.run_training()

    monitored = train(EVERY_2 | {"generate": 64, "log_text": True})
    assert_same_training(monitored, train(None))
    assert get_steps(monitored.callback) == [0, 2, 4]
    assert len(read_scalars(monitored.directory)["geom_generation/looping_share"]) == 3
    assert len(read_logged_texts(monitored.directory, "geom_generation/samples")) == 3


def test_schedule_free_optimizer_has_its_evaluation_weights_measured(integration, tmp_path):
    schedulefree = pytest.importorskip("schedulefree")

    def train(geom):
        optimizers = []

        def build_optimizer(parameters):
            optimizers.append(schedulefree.AdamWScheduleFree(parameters, 0.02))
            optimizers[0].train()
            return optimizers[0]

        options = {"lr_scheduler_type": "constant"} if integration == "huggingface" else {}
        run = TrainingRun(integration, tmp_path / str(bool(geom)), geom, 8, options=options)
        run.build_optimizer = build_optimizer
        return run.run_training(), optimizers[0]

    texts = [generate_markov_ids(256, 5)]
    monitored, optimizer = train({"texts": texts, "context": 8, "every": 4})
    assert_same_training(monitored, train(None)[0])
    training_perplexity = measure(monitored.model, texts, context=8).perplexity
    optimizer.eval()
    expected = measure(monitored.model, texts, context=8).perplexity
    assert monitored.callback.history[-1].perplexity == pytest.approx(expected) != training_perplexity


def test_builtin_prose_needs_only_a_tokenizer_and_is_quoted(integration, tmp_path):
    run = TrainingRun(integration, tmp_path, EVERY_2, steps=2, evaluation=None, tokenizer=build_small_tokenizer())
    history = run.run_training().callback.history
    assert run.callback.protocol.source == "builtin" and all(math.isfinite(probe.corr_dim) for probe in history)
    assert read_history(tmp_path).history[0].recurrences and read_logged_texts(tmp_path, "geom_recurrences/closest")
    # The prose may get worse while the run improves, so a checkpoint is selected on the training loss.
    assert history[-1].guarded_loss == pytest.approx(np.mean(run.losses), rel=1e-3)


def test_missing_text_and_tokenizer_fails_before_the_first_step(integration, tmp_path):
    run = TrainingRun(integration, tmp_path, {}, evaluation=None)
    with pytest.raises(TextError, match=r"Pass tokenizer=\.\.\., or texts="):
        run.run_training()
    assert run.last_step == 0


def test_named_sets_get_a_curve_each(integration, tmp_path):
    texts = {"a": [generate_markov_ids(256, 3)], "b": [generate_markov_ids(256, 4)]}
    TrainingRun(integration, tmp_path, EVERY_2 | {"texts": texts}, steps=2).run_training()
    logged = {tag: values[-1][1] for tag, values in read_scalars(tmp_path).items()}
    assert logged["geom/a/corr_dim"] != logged["geom/b/corr_dim"]
    assert logged["geom/corr_dim"] == pytest.approx((logged["geom/a/corr_dim"] + logged["geom/b/corr_dim"]) / 2)
    assert {"geom_fractal/b/hurst", "geom/b/stage", "geom/a/perplexity"} <= set(logged)


def test_probe_out_of_memory_is_reported_and_training_continues(integration, tmp_path, caplog):
    run = TrainingRun(integration, tmp_path / "a", EVERY_2)

    def raise_out_of_memory(module, args):
        if not module.training and run.last_step == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    run.model.model.norm.register_forward_pre_hook(raise_out_of_memory)
    assert_same_training(run.run_training(), TrainingRun(integration, tmp_path / "b").run_training())
    assert (get_steps(run.callback), [failure.step for failure in run.callback.failures]) == ([0, 4, 6], [2])
    assert "step 2 failed" in caplog.text and "out of memory" in caplog.text


def test_nan_alerts_at_once_and_names_the_healthy_checkpoint(integration, tmp_path, caplog):
    received = []

    def fail_to_notify(alert):
        received.append(alert)
        raise ConnectionError("the pager is unreachable")

    options = {"logging_steps": 500} if integration == "huggingface" else {}
    geom, corrupt = SMALL | {"every": 100, "on_alert": fail_to_notify}, corrupt_head_at_step(3, math.nan)
    run = TrainingRun(
        integration, tmp_path, geom, 7, after_update=corrupt, save_every=1, options=options
    ).run_training()
    (alert,) = run.callback.alerts
    assert (alert.kind, alert.severity, alert.since, alert.checkpoint) == (
        "non_finite",
        "critical",
        4,
        str(run.checkpoint(2)),
    )
    assert alert.step <= 4 + torch.cuda.is_available() and str(run.checkpoint(2)) in alert.message and alert.action
    assert received == [alert] and run.last_step == 7
    assert len(read_logged_texts(tmp_path, "geom/alerts")) == caplog.text.count("non_finite alert") == 1
    assert read_scalars(tmp_path)["geom/alert"][-1] == (7, 2)


@pytest.mark.parametrize(("action", "last_step", "save_count"), [("warn", 6, 0), ("checkpoint", 6, 1), ("stop", 4, 1)])
def test_on_alert_acts_on_a_critical_alert(integration, tmp_path, action, last_step, save_count):
    run = TrainingRun(integration, tmp_path, EVERY_2 | {"on_alert": action}, after_update=corrupt_head_at_step(3))
    assert [(alert.kind, alert.step) for alert in run.run_training().callback.alerts] == [("collapse", 4)]
    assert "Repetition accuracy" in run.callback.alerts[0].message
    assert run.last_step == last_step
    assert len([*tmp_path.glob("checkpoint-4"), *tmp_path.glob("geom-alert-step=4.*")]) == save_count


def test_on_alert_stop_saves_on_a_warning_and_continues(integration, tmp_path):
    def grow_queries(step, model):
        if step == 5:
            model.model.layers[1].self_attn.q_proj.weight.data *= 1e4

    geom = SMALL | {"every": 42, "on_alert": "stop"}
    run = TrainingRun(integration, tmp_path, geom, 42, after_update=grow_queries).run_training()
    (alert,) = run.callback.alerts
    assert (alert.kind, alert.severity, run.last_step) == ("attention_logit_growth", "warning", 42)
    assert "layer 1" in alert.message and "QK-norm" in alert.action
    assert [*tmp_path.glob(f"checkpoint-{alert.step}"), *tmp_path.glob(f"geom-alert-step={alert.step}.*")]
    last_probe = run.callback.history[-1]
    assert (last_probe.alert_level, last_probe.guarded_loss) == (1, pytest.approx(math.log(last_probe.perplexity)))


def test_harmful_spike_alerts_between_probes(integration, tmp_path):
    run = TrainingRun(integration, tmp_path, SMALL | {"every": 100}, 30, after_update=corrupt_head_at_step(24))
    (alert,) = run.run_training().callback.alerts
    assert (alert.kind, alert.since, alert.last_healthy_step) == ("loss_spike", 25, 23)
    assert alert.step <= 25 + torch.cuda.is_available()


def test_second_run_in_the_same_directory_loses_nothing(integration, tmp_path):
    for steps in (4, 2):
        TrainingRun(integration, tmp_path, EVERY_2, steps).run_training()
    assert sorted(get_steps(read_history(file)) for file in tmp_path.rglob("*.jsonl")) == [[0, 2], [0, 2, 4]]


def test_logs_and_checkpoints_hold_no_evaluation_text(integration, tmp_path):
    class MarkingTokenizer:
        def encode(self, text):
            return [3]

        def decode(self, ids):
            return "".join(f"PRIVATE{token}" for token in ids)

    def list_files_with_text(**options):
        directory = tmp_path / str(len(options))
        geom = EVERY_2 | {"tokenizer": MarkingTokenizer(), "generate": 64} | options
        run = TrainingRun(integration, directory, geom, 2, save_every=2).run_training()
        state = run.read_state(2)
        assert set(state) == {
            "version", "lines", "directory", "checkpoints", "earlier_curves", "step", "tokens_seen", "signals",
            "health_row_length",
        }  # fmt: skip
        return {path.name[:10] for path in directory.rglob("*") if path.is_file() and b"PRIVATE" in path.read_bytes()}

    assert list_files_with_text() == set()
    assert {"geom-histo", "events.out", "metadata.t"} <= list_files_with_text(log_text=True)


def test_unwritable_log_directory_fails_before_the_first_step(integration, tmp_path):
    (tmp_path / "geom").write_text("a file, where the directory should be")
    geom = EVERY_2 | ({"log_dir": tmp_path / "geom"} if integration == "loop" else {})
    run = TrainingRun(integration, tmp_path, geom, training=build_rows(8, 0))
    with pytest.raises(OSError, match=r"log directory .*geom is not writable"):
        run.run_training()
    assert run.last_step == 0
