"""Monitor a training loop that uses Lightning Fabric."""

import torch
from byte_corpus import BATCH_SIZE, HELD_OUT_IDS, SEQUENCE_LENGTH, build_llama, parse_options, sample_batch
from lightning.fabric import Fabric

from geomcallback import GeomMonitor

options, fabric, model = parse_options("fabric"), Fabric(devices=1), build_llama()
fabric.launch()
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 3e-3))

token_count = BATCH_SIZE * SEQUENCE_LENGTH * fabric.world_size
monitor = GeomMonitor(
    model, HELD_OUT_IDS, log_dir=options.output, total_steps=options.steps, tokens_per_step=token_count
)
for step in range(1, options.steps + 1):
    ids = fabric.to_device(sample_batch())
    loss = model(ids, labels=ids).loss
    fabric.backward(loss)
    grad_norm = fabric.clip_gradients(model, optimizer, max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()
    monitor.step(step, loss, grad_norm)
monitor.close()
