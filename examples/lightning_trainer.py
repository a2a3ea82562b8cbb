"""Pretrain a small model with Lightning, and watch its geometry."""

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import get_linear_schedule_with_warmup

import speeches
from geomcallback import GeomCallback


class LanguageModel(lightning.LightningModule):
    def __init__(self, model, tokenizer):
        super().__init__()
        self.model, self.tokenizer = model, tokenizer

    def training_step(self, ids):
        loss = self.model(ids, labels=ids).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, ids):
        self.log("val_loss", self.model(ids, labels=ids).loss)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), speeches.LEARNING_RATE)
        schedule = get_linear_schedule_with_warmup(optimizer, 100, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


options = speeches.parse_arguments("lightning")
tokenizer, training, evaluation = speeches.load_data()
callback = GeomCallback(max_overhead=speeches.MAX_OVERHEAD)
trainer = lightning.Trainer(
    max_steps=options.steps,
    default_root_dir=options.output,
    devices=1,
    gradient_clip_val=1.0,
    callbacks=[callback],
)
trainer.fit(
    LanguageModel(speeches.build_small_model(), tokenizer),
    DataLoader(training, speeches.BATCH_SIZE, shuffle=True),
    DataLoader(evaluation, speeches.BATCH_SIZE),
)
speeches.print_history(callback.history, options.output)
