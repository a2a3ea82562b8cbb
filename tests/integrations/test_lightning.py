"""What is particular to Lightning. These tests also cover lightning/compat.py."""

import math
from copy import deepcopy

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from geomcallback import GeomCallback, measure
from tests.models import GruLanguageModel, generate_markov_ids
from tests.training import TrainingRun, corrupt_head_at_step, get_steps, read_scalars

TEXTS = [generate_markov_ids(256, 5)]
ROWS = torch.tensor(generate_markov_ids(80 * 16)).view(-1, 16)


class GruModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = GruLanguageModel()

    def compute_loss(self, ids):
        return nn.functional.cross_entropy(self.model(ids)[:, :-1].mT, ids[:, 1:])

    def training_step(self, ids):
        return self.compute_loss(ids)

    def validation_step(self, ids):
        self.log("val_loss", self.compute_loss(ids))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


def fit(directory, module, callbacks, resume=None, **options):
    defaults = {"max_epochs": 2, "accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        default_root_dir=directory, callbacks=callbacks, enable_model_summary=False, **defaults | options
    )
    trainer.fit(module, DataLoader(ROWS[:64], 8), DataLoader(ROWS[64:], 16), ckpt_path=resume)
    return trainer


class ManualAveraging(lightning.Callback):
    """Validates and saves a moving average, through hooks that we cannot repeat."""

    def on_fit_start(self, trainer, module):
        self.weights = deepcopy(module.state_dict())

    def on_train_batch_end(self, trainer, module, *args):
        for name, weight in module.state_dict().items():
            self.weights[name].lerp_(weight, 0.1)

    def on_validation_epoch_start(self, trainer, module):
        weights, self.weights = self.weights, deepcopy(module.state_dict())
        module.load_state_dict(weights)

    on_validation_epoch_end = on_validation_epoch_start

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["state_dict"] = deepcopy(self.weights)


@pytest.mark.parametrize("scheme", ["before", "after", "manual"])
def test_checkpoint_score_is_that_of_its_averaged_weights(tmp_path, scheme):
    def build_averaging():
        return ManualAveraging() if scheme == "manual" else EMAWeightAveraging(decay=0.9)

    saver = ModelCheckpoint(tmp_path, monitor="geom_select/guarded_loss", save_top_k=-1)
    callbacks = [GeomCallback(TEXTS, context=8, every=4), build_averaging()][:: -1 if scheme == "before" else 1]
    trainer = fit(tmp_path, monitored := GruModule(), [*callbacks, saver])
    assert len(saver.best_k_models) == 2 and {key for key in trainer.callback_metrics if "geom" in key} == {
        saver.monitor
    }
    for path, score in saver.best_k_models.items():
        saved = measure(GruModule.load_from_checkpoint(path, "cpu"), TEXTS, context=8)
        assert math.log(saved.perplexity) == pytest.approx(float(score), rel=1e-5)
    fit(tmp_path, plain := GruModule(), [build_averaging()], enable_checkpointing=False)
    assert all(map(torch.equal, monitored.parameters(), plain.parameters()))


class TwoOptimizerModule(GruModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, ids):
        self.zero_grad()
        self.manual_backward(loss := self.compute_loss(ids))
        self.last_signals = float(loss.detach()), float(nn.utils.get_total_norm([x.grad for x in self.parameters()]))
        for optimizer in self.optimizers():
            optimizer.step()
        self.log("loss", loss)

    def configure_optimizers(self):
        first, *rest = self.parameters()
        return [torch.optim.SGD([first], 0.1), torch.optim.Adam(rest)]


def test_two_optimizers_share_the_step_axis_of_the_loss(tmp_path):
    callback, saver = GeomCallback(TEXTS, context=8, every=4), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(tmp_path, TwoOptimizerModule(), [callback, saver], logger=True, log_every_n_steps=1)
    assert get_steps(callback) == [0, 4, 8, 12, 16] and read_scalars(tmp_path)["loss"][-1][0] == 15
    resumed = GeomCallback(TEXTS, context=8, every=4)
    fit(tmp_path, TwoOptimizerModule(), [resumed], resume=tmp_path / "epoch=0.ckpt")
    assert resumed.history == callback.history


def test_manual_optimization_gives_the_loss_and_the_whole_gradient_norm(tmp_path):
    callback = GeomCallback(TEXTS, context=8)
    fit(tmp_path, module := TwoOptimizerModule(), [callback], max_steps=2)
    check = callback.health_checks[-1]
    assert (check.step, (check.training_loss, check.grad_norm)) == (1, pytest.approx(module.last_signals))


@pytest.mark.parametrize(("save_top_k", "expected"), [(-1, "step=2.ckpt"), (0, None)])
def test_alert_never_names_the_last_checkpoint_file(tmp_path, save_top_k, expected):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_last=True, save_top_k=save_top_k)
    geom, corrupt = {"texts": TEXTS, "context": 8, "every": 100}, corrupt_head_at_step(3, math.nan)
    run = TrainingRun("lightning.pytorch", tmp_path, geom, after_update=corrupt, others=[saver]).run_training()
    assert run.callback.alerts[0].checkpoint == (expected and str(tmp_path / expected))
    assert "save_checkpoint" not in vars(run.trainer)


def test_steps_that_the_loss_scaler_skips_raise_no_alert(tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    options = {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "accelerator": "cpu"}
    run = TrainingRun("lightning.pytorch", tmp_path, {"texts": TEXTS, "context": 8, "every": 100}, options=options)
    assert not run.run_training().callback.alerts and scaler.get_scale() < 2.0**30


def test_forked_workers_return_the_history(tmp_path):
    callback = GeomCallback(TEXTS, context=8, every=2)
    fit(tmp_path, GruModule(), [callback], strategy="ddp_fork", devices=2, max_epochs=1)
    assert get_steps(callback) == [0, 2, 4] and callback.history[-1].tokens_seen == 64 * 16
