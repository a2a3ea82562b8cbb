"""Pretrain a small model with the Hugging Face Trainer, and watch its geometry."""

from transformers import Trainer, TrainingArguments, default_data_collator

import speeches
from geomcallback import GeomCallback

options = speeches.parse_arguments("huggingface")
tokenizer, training, evaluation = speeches.load_data()
callback = GeomCallback(max_overhead=speeches.MAX_OVERHEAD)
Trainer(
    model=speeches.build_small_model(),
    args=TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=speeches.BATCH_SIZE,
        learning_rate=speeches.LEARNING_RATE,
        warmup_steps=100,
        dataloader_pin_memory=False,
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in training],
    eval_dataset=[{"input_ids": row, "labels": row} for row in evaluation],
    processing_class=tokenizer,
    data_collator=default_data_collator,
    callbacks=[callback],
).train()
speeches.print_history(callback.history, options.output)
