"""Monitor OLMo-core's trainer. A second run with the same --output resumes from the last checkpoint."""

from pathlib import Path

import numpy as np
from byte_corpus import BATCH_SIZE, HELD_OUT_IDS, SEQUENCE_LENGTH, TRAINING_ROWS, VOCAB_SIZE, parse_options
from olmo_core.data import NumpyDataLoaderConfig, NumpyFSLDatasetConfig, TokenizerConfig
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import Callback, CheckpointerCallback
from olmo_core.train.train_module import TransformerTrainModuleConfig

from geomcallback import GeomMonitor


class MonitorCallback(Callback):
    priority, state = 2, None  # before the checkpointer, so that a checkpoint holds the results of its own step

    def pre_train(self):
        shape = {"total_steps": self.trainer.max_steps, "tokens_per_step": self.trainer.global_batch_size}
        self.monitor = GeomMonitor(self.trainer.train_module.model, HELD_OUT_IDS, log_dir=options.output, **shape)
        if self.state:
            self.monitor.load_state_dict(self.state)

    def post_train_batch(self):
        self.monitor.step(self.step, *map(self.trainer.get_metric, ("train/CE loss", "optim/total grad norm")))

    def post_train(self):
        self.monitor.close()

    def state_dict(self):
        return self.monitor.state_dict()

    def load_state_dict(self, state_dict):
        self.state = state_dict


options, token_count = parse_options("olmo"), BATCH_SIZE * SEQUENCE_LENGTH
Path(options.output).mkdir(parents=True, exist_ok=True)
TRAINING_ROWS.numpy().astype(np.uint8).tofile(token_path := f"{options.output}/tokens.npy")
tokenizer = TokenizerConfig(vocab_size=VOCAB_SIZE, eos_token_id=0, pad_token_id=1)
dataset = NumpyFSLDatasetConfig(
    paths=[token_path], sequence_length=SEQUENCE_LENGTH, tokenizer=tokenizer, work_dir=options.output
).build()
loader = NumpyDataLoaderConfig(global_batch_size=token_count, seed=0).build(dataset)
model = TransformerConfig.llama_like(d_model=64, vocab_size=VOCAB_SIZE, n_layers=2, n_heads=2).build()
train_module = TransformerTrainModuleConfig(
    rank_microbatch_size=token_count, max_sequence_length=SEQUENCE_LENGTH, optim=AdamWConfig(lr=3e-3), max_grad_norm=1.0
).build(model)
callbacks = {"checkpointer": CheckpointerCallback(save_async=False), "geom": MonitorCallback()}
trainer = TrainerConfig(options.output, max_duration=Duration.steps(options.steps), callbacks=callbacks).build(
    train_module, loader
)
trainer.fit()
