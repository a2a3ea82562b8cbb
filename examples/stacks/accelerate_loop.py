"""Monitor a training loop that uses Accelerate."""

import torch
from accelerate import Accelerator
from byte_corpus import BATCH_SIZE, HELD_OUT_IDS, SEQUENCE_LENGTH, build_llama, parse_options, sample_batch

from geomcallback import GeomMonitor

options, accelerator, model = parse_options("accelerate"), Accelerator(), build_llama()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-3))

token_count = BATCH_SIZE * SEQUENCE_LENGTH * accelerator.num_processes
monitor = GeomMonitor(
    model, HELD_OUT_IDS, log_dir=options.output, total_steps=options.steps, tokens_per_step=token_count
)
accelerator.register_for_checkpointing(monitor)
for step in range(1, options.steps + 1):
    ids = sample_batch().to(accelerator.device)
    loss = model(ids, labels=ids).loss
    accelerator.backward(loss)
    grad_norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    monitor.step(step, loss, grad_norm)
monitor.close()
