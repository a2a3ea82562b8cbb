"""Pretrain a small model in a hand-written loop, and watch its geometry."""

import torch
from rich.progress import track
from transformers import get_linear_schedule_with_warmup

import speeches
from geomcallback import GeomMonitor

options = speeches.parse_arguments("loop")
tokenizer, training, evaluation = speeches.load_data()
model = speeches.build_small_model()
optimizer = torch.optim.AdamW(model.parameters(), speeches.LEARNING_RATE)
schedule = get_linear_schedule_with_warmup(optimizer, 100, options.steps)

monitor = GeomMonitor(
    model,
    list(evaluation),
    tokenizer=tokenizer,
    log_dir=options.output,
    total_steps=options.steps,
    tokens_per_step=speeches.BATCH_SIZE * speeches.SEQUENCE_LENGTH,
    sequence_length=speeches.SEQUENCE_LENGTH,
    max_overhead=speeches.MAX_OVERHEAD,
)
for step in track(range(1, options.steps + 1), "Training"):
    ids = training[torch.randint(len(training), (speeches.BATCH_SIZE,))]
    loss = model(ids, labels=ids).loss
    loss.backward()
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    monitor.step(step, loss, grad_norm)
monitor.close()
speeches.print_history(monitor.history, options.output)
