"""One small training run, written for each integration, and readers for its logs."""

import importlib
import json
import random
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator

from geomcallback import GeomCallback, GeomMonitor
from tests.models import build_tiny_model, generate_markov_ids

TRAINERS = ["huggingface", "lightning.pytorch"]
INTEGRATIONS = [*TRAINERS, "loop"]
SMALL = {"documents": 2, "tokens": 256, "context": 8}
EVERY_2 = SMALL | {"every": 2}
LENGTH = 32


def build_rows(count, seed):
    return [
        {"input_ids": ids, "labels": ids}
        for ids in torch.tensor(generate_markov_ids(count * LENGTH, seed)).view(-1, LENGTH)
    ]


def build_adamw(parameters):
    return torch.optim.AdamW(parameters, 3e-3)


class SimulatedCrash(Exception):
    pass


@dataclass
class TrainingRun:
    integration: str
    directory: Path
    geom: dict | list | None = None  # the options of each callback
    steps: int = 6
    model: Any = field(default_factory=lambda: build_tiny_model(attention_dropout=0.1))
    training: Any = field(default_factory=lambda: build_rows(128, 0))
    evaluation: Any = field(default_factory=lambda: build_rows(32, 1))
    tokenizer: Any = None
    after_update: Any = None  # called with the step and the model, before our callback
    save_every: int | None = None
    resume: int | None = None
    shuffle: bool = True
    options: dict = field(default_factory=dict)  # the trainer's own
    others: list = field(default_factory=list)  # callbacks
    batch: int = 4
    build_optimizer: Any = None  # a function of the parameters; default: AdamW

    def run_training(self):
        if "lightning" in self.integration:
            importlib.import_module(self.integration)  # importing it draws a number
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        self.losses, self.last_step = [], 0
        self.model.train()
        self._callback_options = [] if self.geom is None else self.geom if isinstance(self.geom, list) else [self.geom]
        {"huggingface": self._train_huggingface, "loop": self._train_loop}.get(
            self.integration, self._train_lightning
        )()
        self.random_state = (random.random(), np.random.rand(), torch.rand(1).item())
        return self

    def checkpoint(self, step):
        return self.directory / (f"checkpoint-{step}" if self.integration == "huggingface" else f"step={step}.ckpt")

    def read_state(self, step):
        """Return the first callback's state in the checkpoint of `step`."""
        if self.integration == "huggingface":
            return json.loads((self.checkpoint(step) / "trainer_state.json").read_text())["stateful_callbacks"][
                "geomcallback"
            ]
        contents = torch.load(self.checkpoint(step), weights_only=True)
        return contents["monitors"][0] if self.integration == "loop" else contents["geomcallback"]

    def _note_update(self, step):
        self.last_step = step
        if self.after_update:
            self.after_update(step, self.model)

    def _build_callbacks(self):
        self.callbacks = [GeomCallback(**options) for options in self._callback_options]
        self.callback = self.callbacks[0] if self.callbacks else None
        return [*self.others, *self.callbacks]

    def _train_huggingface(self):
        run = self

        class UpdateCallback(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                run._note_update(state.global_step)

        options = {
            "max_steps": self.steps,
            "per_device_train_batch_size": self.batch,
            "learning_rate": 3e-3,
            "logging_steps": 1,
            "save_strategy": "steps" if self.save_every else "no",
            "save_steps": self.save_every or 500,
            "disable_tqdm": True,
            "use_cpu": not torch.cuda.is_available(),
        }
        self.trainer = Trainer(
            self.model,
            TrainingArguments(str(self.directory), **options | self.options),
            data_collator=default_data_collator,
            train_dataset=self.training,
            eval_dataset=self.evaluation,
            processing_class=self.tokenizer,
            optimizers=(self.build_optimizer and self.build_optimizer(self.model.parameters()), None),
            callbacks=[UpdateCallback(), *self._build_callbacks()],
        )
        self.trainer.train(str(self.checkpoint(self.resume)) if self.resume else None)
        self.losses = [entry["loss"] for entry in self.trainer.state.log_history if "loss" in entry]

    def _train_lightning(self):
        run, pl = self, importlib.import_module(self.integration)
        options = {"max_steps": self.steps, "logger": False, "devices": 1} | self.options
        parallelize = options.pop("parallelize", None)

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.model, self.tokenizer = run.model, run.tokenizer

            def configure_model(self):
                if parallelize:
                    parallelize(self.model, self.device_mesh)

            def training_step(self, batch):
                loss = self.model(**batch).loss
                run.losses.append(loss.item())
                self.log("loss", loss)
                return loss

            def validation_step(self, batch, index, dataloader_idx=0):
                self.log("val_loss", self.model(**batch).loss)

            def configure_optimizers(self):
                return (run.build_optimizer or build_adamw)(self.parameters())

        class UpdateCallback(pl.Callback):
            def on_train_batch_end(self, trainer, *args):
                if trainer.global_step > run.last_step:
                    run._note_update(trainer.global_step)

        def build_loader(data):
            if isinstance(data, dict):
                return {name: build_loader(part) for name, part in data.items()}
            return data and DataLoader(data, self.batch, collate_fn=default_data_collator)

        callbacks = [UpdateCallback(), *self._build_callbacks()]
        if self.save_every:
            every = {"every_n_train_steps": self.save_every, "save_top_k": -1}
            callbacks.append(pl.callbacks.ModelCheckpoint(self.directory, "{step}", **every))
        self.trainer = pl.Trainer(
            default_root_dir=self.directory,
            callbacks=callbacks,
            enable_checkpointing=any(isinstance(other, pl.callbacks.Checkpoint) for other in callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        training = DataLoader(self.training, self.batch, shuffle=self.shuffle and hasattr(self.training, "__len__"))
        resume = self.checkpoint(self.resume) if self.resume else None
        self.trainer.fit(Module(), training, build_loader(self.evaluation), ckpt_path=resume)

    def _train_loop(self):
        model, first = self.model, 1
        optimizer = (self.build_optimizer or build_adamw)(model.parameters())
        texts = self.evaluation and [[token for row in self.evaluation for token in row["input_ids"].tolist()]]
        texts = texts and [texts[0][start : start + 256] for start in range(0, len(texts[0]), 256)]
        shape = {"total_steps": self.steps, "tokens_per_step": self.batch * LENGTH, "sequence_length": LENGTH}
        saved = torch.load(self.checkpoint(self.resume)) if self.resume else None
        self.callbacks = [
            GeomMonitor(
                model, **{"texts": texts, "tokenizer": self.tokenizer, "log_dir": self.directory} | shape | options
            )
            for options in self._callback_options
        ]
        self.callback = self.callbacks[0] if self.callbacks else None
        if saved:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            torch.set_rng_state(saved["random"])
            first = self.resume + 1
            for monitor, state in zip(self.callbacks, saved["monitors"], strict=False):
                monitor.load_state_dict(state)
        for step in range(first, self.steps + 1):
            batch = default_data_collator([self.training[i] for i in torch.randint(len(self.training), (self.batch,))])
            loss = model(**batch).loss
            loss.backward()
            grad_norm = torch.nn.utils.get_total_norm([x.grad for x in model.parameters() if x.grad is not None])
            optimizer.step()
            optimizer.zero_grad()
            self.losses.append(loss.item())
            self._note_update(step)
            for monitor in self.callbacks:
                monitor.step(step, loss, grad_norm)
            if self.save_every and step % self.save_every == 0:
                for monitor in self.callbacks:
                    monitor.saved(step, self.checkpoint(step))
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                state |= {"random": torch.get_rng_state(), "monitors": [m.state_dict() for m in self.callbacks]}
                self.directory.mkdir(exist_ok=True)
                torch.save(state, self.checkpoint(step))
            if any(monitor.should_stop for monitor in self.callbacks):
                break
        for monitor in self.callbacks:
            monitor.close()


def get_local_part(tensor):
    return getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor))


def assert_same_training(first, second):
    assert first.losses and first.losses == second.losses
    assert first.random_state == second.random_state
    expected = dict(second.model.named_parameters()) | dict(second.model.named_buffers())
    for name, actual in (*first.model.named_parameters(), *first.model.named_buffers()):
        assert torch.equal(get_local_part(actual), get_local_part(expected[name])), name


def read_events(directory):
    """Each run under `directory`, as TensorBoard reads it."""
    runs = sorted({path.parent for path in Path(directory).rglob("events.out.*")})
    return [EventAccumulator(str(run), {"scalars": 0, "images": 0, "tensors": 0}).Reload() for run in runs]


def read_scalars(directory):
    found = defaultdict(list)
    for run in read_events(directory):
        for tag in run.Tags()["scalars"]:
            found[tag] += [(event.step, event.value) for event in run.Scalars(tag)]
    return dict(found)


def read_logged_texts(directory, tag):
    tag += "/text_summary"
    found = (event for run in read_events(directory) if tag in run.Tags()["tensors"] for event in run.Tensors(tag))
    return [event.tensor_proto.string_val[0].decode() for event in found]


def find_history_file(directory):
    (path,) = directory.rglob("geom-history.jsonl")
    return path


def get_steps(callback):
    return [probe.step for probe in callback.history]


def corrupt_head_at_step(target_step, value=None):
    """An `after_update` that overwrites the head: with `value`, or else with large random weights."""

    def corrupt_head(step, model):
        if step == target_step:
            weight = get_local_part(model.get_output_embeddings().weight).data
            noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
            weight.copy_(noise if value is None else torch.full_like(noise, value))

    return corrupt_head
