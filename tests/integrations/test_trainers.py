"""What is particular to each trainer."""

import csv
import pickle
import subprocess
import sys

import lightning
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from transformers import EarlyStoppingCallback, TrainerCallback

from geomcallback import GeomCallback
from tests.models import build_tiny_model
from tests.training import (
    EVERY_2,
    SMALL,
    TRAINERS,
    TrainingRun,
    assert_same_training,
    build_rows,
    corrupt_head_at_step,
    get_steps,
    read_scalars,
)


def test_callback_works_in_the_pytorch_lightning_namespace(tmp_path):
    run = TrainingRun("pytorch_lightning", tmp_path, EVERY_2).run_training()
    assert [step for step, _ in read_scalars(tmp_path)["geom/corr_dim"]] == get_steps(run.callback) == [0, 2, 4, 6]


def test_callback_imports_no_trainer_and_works_with_one_imported_later(tmp_path):
    script = f"""
import random, sys, torch
random.seed(0)
import geomcallback
callback = geomcallback.GeomCallback([list(range(50)) + list(range(50))[::-1] + [i * i % 47 for i in range(200)]], every=1)
optional = "transformers lightning pytorch_lightning plotly bitsandbytes peft datasets triton typer jinja2".split()
assert not set(optional) & set(sys.modules), set(optional) & set(sys.modules)
assert random.random() == random.Random(0).random()
import lightning, torch
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = torch.nn.Embedding(50, 8), torch.nn.GRU(8, 8, batch_first=True), torch.nn.Linear(8, 50)
    def forward(self, ids):
        return self.head(self.mix(self.embed(ids))[0])
    def training_step(self, ids):
        return self(ids).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
trainer = lightning.Trainer(max_steps=2, callbacks=[callback], default_root_dir={str(tmp_path)!r}, devices=1)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.randint(50, (8, 8))))
assert [probe.step for probe in callback.history] == [0, 1, 2]
"""  # noqa: E501
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("integration", TRAINERS)
def test_callback_pickles_and_has_its_own_state_key(integration, tmp_path):
    callback = TrainingRun(integration, tmp_path, EVERY_2, steps=2).run_training().callback
    copy = pickle.loads(pickle.dumps(callback))
    assert (copy.history, copy.state_key) == (callback.history, callback.state_key)
    assert GeomCallback().state_key != GeomCallback().state_key


@pytest.mark.parametrize("integration", TRAINERS)
def test_dict_of_evaluation_sets_gets_a_curve_each(integration, tmp_path):
    TrainingRun(
        integration, tmp_path, EVERY_2, steps=2, evaluation={"news": build_rows(16, 1), "code": build_rows(16, 2)}
    ).run_training()
    assert {"geom/news/corr_dim", "geom/code/perplexity", "geom/corr_dim"} <= set(read_scalars(tmp_path))


@pytest.mark.parametrize("integration", TRAINERS)
def test_streams_train_and_evaluate_unchanged(integration, tmp_path):
    def run(geom):
        datasets = pytest.importorskip("datasets")
        streams = (datasets.Dataset.from_list(build_rows(40, seed)).with_format("torch") for seed in (0, 1))
        training, evaluation = (stream.to_iterable_dataset().with_format("torch") for stream in streams)
        return TrainingRun(
            integration, tmp_path / str(bool(geom)), geom, training=training, evaluation=evaluation
        ).run_training()

    monitored = run({"tokens": 256, "context": 512})
    assert_same_training(monitored, run(None))
    assert (monitored.callback.protocol.context, monitored.callback.protocol.lengths) == (32, (256,) * 4)


def test_lightning_loads_validation_data_before_the_first_validation(tmp_path):
    options = {"check_val_every_n_epoch": 5, "num_sanity_val_steps": 0}
    assert (
        TrainingRun("lightning.pytorch", tmp_path, EVERY_2, steps=2, options=options)
        .run_training()
        .callback.protocol.joined
    )


def test_huggingface_loggers_get_everything_once(tmp_path):
    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            received.append((state.global_step, logs))

    received = []
    TrainingRun(
        "huggingface", tmp_path, EVERY_2, options={"report_to": "tensorboard"}, others=[Logger()]
    ).run_training()
    assert [step for step, logs in received if "geom/corr_dim" in logs] == [0, 2, 4, 6]
    logged = read_scalars(tmp_path)
    assert (len(logged["geom/corr_dim"]), len(logged["train/loss"])) == (4, 6)
    assert not [tag for tag in logged if tag.startswith("train/geom")]
    assert len(list(tmp_path.rglob("events.out.*"))) == 1


def test_lightning_loggers_get_everything_once(tmp_path):
    loggers = [
        lightning.pytorch.loggers.CSVLogger(tmp_path, "csv"),
        lightning.pytorch.loggers.TensorBoardLogger(tmp_path),
    ]
    TrainingRun("lightning.pytorch", tmp_path, EVERY_2, options={"logger": loggers}).run_training()
    with (tmp_path / "csv/version_0/metrics.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file) if row["geom/corr_dim"]] == ["0", "2", "4", "6"]
    assert len(read_scalars(loggers[1].log_dir)["geom/corr_dim"]) == 4


def test_huggingface_selects_and_stops_on_our_metric(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "geom_select/guarded_loss"}
    options |= {"load_best_model_at_end": True}
    others = [EarlyStoppingCallback(2)]
    run = TrainingRun("huggingface", tmp_path, SMALL | {"every": 100}, 30, save_every=3, options=options, others=others)
    run.after_update = corrupt_head_at_step(7)
    assert get_steps(run.run_training().callback) == [0, 3, 6, 9, 12]
    assert run.trainer.state.best_model_checkpoint == str(run.checkpoint(6))


def test_lightning_selects_and_stops_on_our_metric(tmp_path):
    best = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", monitor="geom_select/guarded_loss")
    others = [lightning.pytorch.callbacks.EarlyStopping("geom_select/guarded_loss", patience=2), best]
    run = TrainingRun(
        "lightning.pytorch", tmp_path, SMALL | {"every": 100}, 30, options={"val_check_interval": 3}, others=others
    )
    run.after_update = corrupt_head_at_step(7)
    assert get_steps(run.run_training().callback) == [0, 3, 6, 9, 12]
    assert best.best_model_path == run.callback.alerts[0].checkpoint == str(run.checkpoint(6))


def test_save_on_alert_keeps_the_last_healthy_checkpoint(tmp_path):
    run = TrainingRun(
        "huggingface", tmp_path, EVERY_2 | {"on_alert": "stop"}, 9, save_every=4, options={"save_total_limit": 1}
    )
    run.after_update = corrupt_head_at_step(5)
    run.run_training()
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-6"]
    assert run.trainer.args.save_total_limit == 1


class ConfiguredModule(lightning.LightningModule):
    def __init__(self, rate: float = 1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.model = build_tiny_model().train()

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        pass

    def train_dataloader(self):
        return torch.utils.data.DataLoader(build_rows(16, 0), 4)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(build_rows(16, 1), 4)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.rate)


def test_lightning_cli_sets_options_from_yaml(tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text(f"""
trainer:
  max_steps: 3
  devices: 1
  default_root_dir: {tmp_path}
  callbacks:
    - class_path: geomcallback.GeomCallback
      init_args: {{every: 2, tokens: 256, context: 8, stride: auto, on_alert: stop, protocol: small, log_text: true,
        alerts: {{regression: false, loss_spike: 0.8}}}}
""")
    monkeypatch.setattr(sys, "argv", ["train"])
    LightningCLI(ConfiguredModule, args=["fit", "--config", str(tmp_path / "run.yaml")])
    assert [step for step, _ in read_scalars(tmp_path)["geom/corr_dim"]] == [0, 2, 3]


class VaryingLengthStream(torch.utils.data.IterableDataset):
    """Batches of four rows, whose lengths follow `lengths`."""

    def __init__(self, lengths):
        self.lengths = lengths

    def __iter__(self):
        for index, row in enumerate(build_rows(64, 0)):
            yield {key: ids[: self.lengths[index // 4 % len(self.lengths)]] for key, ids in row.items()}


@pytest.mark.parametrize("integration", TRAINERS)
def test_resume_keeps_the_stored_context_whatever_the_batch_length(integration, tmp_path):
    def train(lengths, resume):
        geom = {"documents": 1, "tokens": 256, "context": 512, "every": 2}
        run = TrainingRun(
            integration, tmp_path, geom, 4, training=VaryingLengthStream(lengths), save_every=2, resume=resume
        )
        return run.run_training().callback

    assert train([20, 32, 12], None).protocol.context == 20
    for lengths in ([12], [32]):
        resumed = train(lengths, 2)
        assert (resumed.protocol.context, get_steps(resumed)) == (20, [0, 2, 4])


@pytest.mark.parametrize("integration", TRAINERS)
def test_context_is_capped_by_the_longest_row_and_not_the_first_batch(integration, tmp_path):
    rows = [
        {key: ids[: 24 if index >= 4 else 10] for key, ids in row.items()} for index, row in enumerate(build_rows(8, 0))
    ]
    options = {"train_sampling_strategy": "sequential"} if integration == "huggingface" else {}
    geom = {"documents": 1, "tokens": 256}
    run = TrainingRun(integration, tmp_path, geom, 1, training=rows, shuffle=False, options=options).run_training()
    assert run.callback.protocol.context == 24
