"""Monitor torchtitan's Llama, whose forward pass takes one packed sequence."""

import torch
from byte_corpus import BATCH_SIZE, HELD_OUT_IDS, SEQUENCE_LENGTH, parse_options, sample_batch
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config

from geomcallback import GeomMonitor


def compute_logits(model, input_ids):
    length, outputs = input_ids.shape[1], []
    for rows in input_ids.split(max(1, 256 // length)):  # uncompiled FlexAttention stores the score of every pair
        positions = torch.arange(length, device=rows.device).repeat(len(rows))
        outputs.append(model(rows.flatten(), positions, model._get_attention_metadata(positions)))
    output = torch.cat(outputs).unflatten(0, input_ids.shape)
    return model.lm_head(output) if model._skip_lm_head else output  # a chunked loss applies the head itself


options = parse_options("torchtitan")
config = build_model_config("debugmodel", parallelism=ParallelismConfig(), seq_len=SEQUENCE_LENGTH, attn_backend="flex")
del config.layers[2:]
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
with device:
    model = config.build()
model.init_states(buffer_device=device)
if device.type == "cpu":  # FlexAttention has no backward pass on a CPU, so only the final norm and the head train
    torch.compiler.set_stance("force_eager")
    model.tok_embeddings.requires_grad_(False)
    model.layers.requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

shape = {
    "total_steps": options.steps,
    "tokens_per_step": BATCH_SIZE * SEQUENCE_LENGTH,
    "sequence_length": SEQUENCE_LENGTH,
}
sizes = {"documents": 1, "tokens": 64, "context": 16}  # small enough for a CPU
monitor = GeomMonitor(model, HELD_OUT_IDS, log_dir=options.output, forward=compute_logits, **shape, **sizes)
for step in range(1, options.steps + 1):
    ids = sample_batch().to(device)
    loss = torch.nn.functional.cross_entropy(compute_logits(model, ids)[:, :-1].mT, ids[:, 1:])
    loss.backward()
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    monitor.step(step, loss, grad_norm)
monitor.close()
