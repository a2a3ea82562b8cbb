"""What the callback must not disturb in the Hugging Face Trainer. These tests also cover huggingface/compat.py."""

import json
import logging
from pathlib import Path

import pytest
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.utils import logging as transformers_logging

from geomcallback import GeomCallback, read_history
from tests.models import build_tiny_model, generate_markov_ids
from tests.training import EVERY_2, TrainingRun, build_rows, corrupt_head_at_step, get_steps

SELECTION = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "geom_select/guarded_loss"}


def build_trainer(directory, callback, trainer_class=Trainer, model_init=None, **options):
    defaults = {"max_steps": 4, "use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "learning_rate": 1e-2}
    return trainer_class(
        None if model_init else build_tiny_model(num_hidden_layers=1),
        TrainingArguments(str(directory), **defaults | options),
        train_dataset=build_rows(64, 0),
        eval_dataset=build_rows(32, 1),
        model_init=model_init,
        callbacks=[callback] if callback else [],
    )


@pytest.fixture
def transformers_warnings(caplog):
    transformers_logging.add_handler(caplog.handler)
    with caplog.at_level(logging.WARNING, "transformers"):
        yield caplog
    transformers_logging.remove_handler(caplog.handler)


def test_other_callbacks_see_their_own_logs_and_a_failing_one_costs_no_other(tmp_path):
    class LossReader(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            assert "loss" in logs or "train_runtime" in logs

        def on_epoch_end(self, args, state, control, **kwargs):
            last_losses.append(state.log_history[-1]["loss"])

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logged_steps.extend([state.global_step] * ("geom/corr_dim" in logs))

    last_losses, logged_steps = [], []
    run = TrainingRun("huggingface", tmp_path, EVERY_2, 5, others=[LossReader(), Logger()]).run_training()
    assert (last_losses, logged_steps) == (run.losses[-1:], [0, 2, 4, 5])
    assert not any("geom" in key for entry in run.trainer.state.log_history for key in entry)


@pytest.mark.parametrize("key", [None, "geom_select/guarded_loss", "eval_geom/perplexity"])
def test_evaluation_metrics_gain_only_the_selected_key(tmp_path, key):
    class MetricReader(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            keys.update(name for name in metrics if "geom" in name)

    keys = set()
    trainer = build_trainer(tmp_path, GeomCallback(**EVERY_2), **SELECTION | {"metric_for_best_model": key})
    trainer.add_callback(MetricReader())
    trainer.train()
    assert keys == ({"eval_" + key.removeprefix("eval_")} if key else set())


def test_hyperparameter_search_gets_the_same_objective(tmp_path):
    optuna = pytest.importorskip("optuna")

    def search(callback):
        trainer = build_trainer(
            tmp_path,
            callback,
            model_init=lambda: build_tiny_model(num_hidden_layers=1),
            eval_strategy="steps",
            eval_steps=4,
        )
        best = trainer.hyperparameter_search(
            lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", [1e-5, 1e-2])},
            n_trials=2,
            backend="optuna",
            sampler=optuna.samplers.GridSampler({"learning_rate": [1e-5, 1e-2]}, seed=0),
        )
        return best.objective, best.hyperparameters

    assert search(GeomCallback(**EVERY_2)) == search(None)
    assert [get_steps(read_history(tmp_path / f"run-{trial}")) for trial in (0, 1)] == [[0, 2, 4]] * 2


def test_eval_on_start_and_restored_states_give_no_false_warning(tmp_path, transformers_warnings):
    options = SELECTION | {"eval_on_start": True, "restore_callback_states_from_checkpoint": True}
    for resume in (None, 2):
        others = [EarlyStoppingCallback(5)]
        run = TrainingRun(
            "huggingface", tmp_path, EVERY_2, 4, save_every=2, resume=resume, options=options, others=others
        )
        assert get_steps(run.run_training().callback) == [0, 2, 4]
    assert (
        "early stopping is disabled" not in transformers_warnings.text and "Ignoring" not in transformers_warnings.text
    )
    TrainingRun(
        "huggingface", tmp_path, None, 4, resume=2, options=options | {"metric_for_best_model": "loss"}
    ).run_training()
    assert "Ignoring. (EarlyStoppingCallback, geomcallback)" in transformers_warnings.text


def test_stop_saves_under_the_best_strategy(tmp_path):
    options = SELECTION | {"save_strategy": "best", "save_total_limit": 1}
    geom = EVERY_2 | {"on_alert": "stop"}
    run = TrainingRun(
        "huggingface", tmp_path, geom, after_update=corrupt_head_at_step(3), options=options
    ).run_training()
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    assert run.callback.alerts[0].checkpoint == str(run.checkpoint(2)) and "collapse" in json.dumps(run.read_state(4))


def test_alert_names_no_checkpoint_of_an_earlier_run(tmp_path):
    (tmp_path / "checkpoint-1").mkdir()
    run = TrainingRun("huggingface", tmp_path, EVERY_2, after_update=corrupt_head_at_step(3)).run_training()
    assert run.callback.alerts[0].checkpoint is None


@pytest.mark.parametrize("failing_step", [0, 3])
def test_batch_size_retry_leaves_one_curve(tmp_path, failing_step):
    class MemoryLimitedTrainer(Trainer):
        def training_step(self, model, inputs, *args, **kwargs):
            if len(inputs["input_ids"]) > 8 and self.state.global_step >= failing_step:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, *args, **kwargs)

    callback = GeomCallback(**EVERY_2)
    build_trainer(
        tmp_path, callback, MemoryLimitedTrainer, auto_find_batch_size=True, per_device_train_batch_size=10
    ).train()
    assert [path.parent.name for path in tmp_path.rglob("*.jsonl")] == ["geom"]
    assert get_steps(callback) == [0, 2, 4] and read_history(tmp_path).history == callback.history


def test_accumulated_loss_and_gradient_norm_are_the_trainers(tmp_path):
    options = {"gradient_accumulation_steps": 3, "logging_steps": 1}
    run = TrainingRun("huggingface", tmp_path, EVERY_2, 1, options=options).run_training()
    logged, check = run.trainer.state.log_history[0], run.callback.health_checks[-1]
    assert (check.training_loss, check.grad_norm) == pytest.approx((logged["loss"], logged["grad_norm"]))
    assert run.callback.history[-1].tokens_seen == 3 * 4 * 32


def test_subclass_evaluation_sampler_decides_the_rows(tmp_path):
    class SplitTrainer(Trainer):
        def _get_eval_sampler(self, eval_dataset):
            return range(16, 32)

    def get_digest(trainer_class, rows):
        callback = GeomCallback(**EVERY_2)
        trainer = build_trainer(tmp_path, callback, trainer_class, max_steps=1)
        trainer.eval_dataset = rows
        trainer.train()
        return callback.protocol.digest

    assert get_digest(SplitTrainer, build_rows(32, 1)) == get_digest(Trainer, build_rows(32, 1)[16:])


def test_version_1_state_resumes_on_its_own_ids_and_is_not_published_again(tmp_path):
    state = json.loads((Path(__file__).parents[1] / "history/stored/state-1.json").read_text())
    plain = TrainingRun("huggingface", tmp_path, None, 4, save_every=4).run_training()
    path = plain.checkpoint(4) / "trainer_state.json"
    trainer_state = json.loads(path.read_text())
    trainer_state["stateful_callbacks"]["geomcallback"] = state
    path.write_text(json.dumps(trainer_state))

    finished = TrainingRun("huggingface", tmp_path, {"every": 2}, 4, resume=4).run_training()
    assert "documents" not in finished.trainer.state.stateful_callbacks["geomcallback"]
    run = TrainingRun("huggingface", tmp_path, {"every": 2}, 6, save_every=2, resume=4, evaluation=None).run_training()
    assert get_steps(run.callback) == [0, 1, 3, 4, 6] and run.callback.history[0].recurrences
    published = json.dumps(run.read_state(6)) + (tmp_path / "geom/geom-history.jsonl").read_text()
    assert state["documents"][0]["ids"] not in published and "before" not in published
    expected = GeomCallback([generate_markov_ids(256, 1), generate_markov_ids(256, 2)], context=8)
    build_trainer(tmp_path / "other", expected, max_steps=1).train()
    assert run.callback.protocol.digest == expected.protocol.digest
