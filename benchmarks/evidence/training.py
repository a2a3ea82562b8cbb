"""Trains one run under a monitor with default options."""

import math
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict, replace

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.evidence.corpora import BPE_VOCAB_SIZE, load_texts, load_tokenizer, load_training_ids
from benchmarks.evidence.storage import encode_monitor
from geomcallback import GeomMonitor

SPIKE_STEP_COUNT = 10
# A dense monitor gets the forward tokens that 1% of a run of this many tokens pays for.
DENSE_RUN_TOKENS = {"standard": 100_000_000, "small": 300_000_000}


class MaskedModel(nn.Module):
    """Adds `mask_value`, and not minus infinity, to the attention logits of later positions."""

    def __init__(self, model, mask_value):
        super().__init__()
        self.model, self.mask_value = model, mask_value

    def forward(self, input_ids):
        length = input_ids.shape[1]
        mask = torch.full((length, length), self.mask_value, device=input_ids.device).triu(1)
        return self.model(input_ids, attention_mask=mask.expand(len(input_ids), 1, -1, -1))


def get_tokenizer_name(spec):
    return spec.architecture if spec.vocabulary == "own" else spec.vocabulary


def build_model(spec):
    if spec.vocabulary == "own":
        return AutoModelForCausalLM.from_pretrained(spec.architecture, dtype=torch.float32).train()
    head_count = max(1, spec.hidden_size // (32 if spec.hidden_size < 128 else 64))
    config = AutoConfig.for_model(
        spec.architecture,
        vocab_size=256 if spec.vocabulary == "bytes" else BPE_VOCAB_SIZE,
        hidden_size=spec.hidden_size,
        intermediate_size=3 * spec.hidden_size,
        num_hidden_layers=spec.layer_count,
        num_attention_heads=head_count,
        num_key_value_heads=head_count,
        max_position_embeddings=spec.sequence_length,
        attn_pdrop=0.0,
        use_cache=False,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    )
    model = AutoModelForCausalLM.from_config(config).train()
    if spec.uses_bfloat16 and spec.half != "large":  # most CPUs emulate bfloat16 slowly, so only the head takes it
        model.base_model.forward = torch.autocast("cpu", enabled=False)(model.base_model.forward)
    if spec.event in ("dropped_mask", "finite_mask"):
        return MaskedModel(model, -float(spec.event_size or math.inf))
    return model


def get_learning_rate(spec, step):
    progress = step / spec.steps
    factor = {
        "constant": 1,
        "linear": 1 - 0.95 * progress,
        "cosine": 0.55 + 0.45 * math.cos(math.pi * progress),
        "cooldown": min(1, 5.01 - 5 * progress),
        "restarts": 0.5 + 0.5 * math.cos(math.pi * (3 * (step - 1) / spec.steps % 1)),
    }[spec.schedule]
    is_spike = spec.event == "learning_rate_spike" and 0 <= step - spec.event_step < SPIKE_STEP_COUNT
    return spec.learning_rate * min(step / max(1, spec.warmup_steps), factor) * (spec.event_size if is_spike else 1)


def get_event_size(spec, step):
    """`event_size` at the last step, and 0 up to `event_step`."""
    return spec.event_size * max(0, step - spec.event_step) / (spec.steps - spec.event_step)


def sample_batch(spec, step):
    def sample_rows(corpus):
        ids = load_training_ids(corpus, get_tokenizer_name(spec))
        if spec.event in ("small_corpus", "replay") and step >= spec.event_step:
            ids = ids[: int(spec.event_size)]
        starts = torch.randint(len(ids) - length, (spec.batch_size, 1))
        return ids[starts + torch.arange(length)].long()

    length = spec.sequence_length
    if spec.event == "length_warmup":
        length = min(length, 8 + (length - 8) * step // spec.event_step)
    rows = sample_rows(spec.corpus)
    if spec.event in ("new_domain", "reweighting"):
        fraction = spec.event_size if step >= spec.event_step else 0.2 * (spec.event == "reweighting")
        other_rows = sample_rows("code" if spec.corpus == "prose" else "prose")
        rows = torch.where(torch.rand(len(rows), 1) < fraction, other_rows, rows)
    return rows


def compute_losses(spec, step, model, ids):
    """Return the cross-entropy, and the loss to minimize."""
    targets = ids[:, 1:].flatten()
    if spec.event == "label_noise":
        is_noisy = torch.rand(len(targets), device=ids.device) < get_event_size(spec, step)
        targets = torch.where(is_noisy, targets[torch.randperm(len(targets))], targets)
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=spec.uses_bfloat16):
        logits = model(input_ids=ids).logits[:, :-1].flatten(0, 1).float()
    loss = nn.functional.cross_entropy(logits, targets)
    if spec.event == "negative_z_loss" and step >= spec.event_step:  # z-loss with a sign error
        return loss, loss - spec.event_size * logits.logsumexp(1).mean()
    return loss, loss


@torch.no_grad()
def apply_event(spec, step, model, optimizer):
    """Runs between the backward pass and the optimizer step."""
    last_matrix = [weight for weight in model.parameters() if weight.ndim == 2][-1]
    if spec.event == "weight_decay":
        optimizer.param_groups[0]["weight_decay"] = get_event_size(spec, step)
    elif spec.event == "weight_noise":
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=get_event_size(spec, step))
    elif step == spec.event_step:
        if spec.event == "nan_gradient":
            last_matrix.grad[0, 0] = math.nan
        elif spec.event == "nan_weight":
            last_matrix[0, 0] = math.nan
        elif spec.event == "reset_head":  # as when a resume fails to load it
            model.get_output_embeddings().weight.normal_(0, 0.02)
        elif spec.event == "dropped_mask":
            model.mask_value = 0.0


def iter_steps(spec, model, device):
    """Train, and yield each step with its loss and gradient norm."""
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=spec.weight_decay, fused=True)
    for step in range(1, spec.steps + 1):
        optimizer.param_groups[0]["lr"] = get_learning_rate(spec, step)
        loss, objective = compute_losses(spec, step, model, sample_batch(spec, step).to(device, non_blocking=True))
        objective.backward()
        if spec.event:
            apply_event(spec, step, model, optimizer)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0 if spec.clips_gradients else math.inf)
        optimizer.step()
        optimizer.zero_grad()
        yield step, loss.detach(), grad_norm


def train(spec, device):
    """Return the run's spec, its step signals and the records of its monitors."""
    torch.manual_seed(spec.seed)
    model = build_model(spec).to(device)
    if spec.pretraining_steps:
        pretraining = replace(spec, steps=spec.pretraining_steps, corpus="prose", learning_rate=3e-3, schedule="cosine")
        for _ in iter_steps(pretraining, model, device):
            pass
    texts = None if spec.measures_builtin_text else load_texts(spec.corpus)[1]
    options = {"default": {"tokens_per_step": spec.batch_size * spec.sequence_length}}
    if protocol := spec.dense_protocol:
        # The same budget in forward tokens, but max_overhead=1 keeps the clock from thinning it.
        budget = {"max_overhead": 1, "tokens_per_step": DENSE_RUN_TOKENS[protocol] // 100 // spec.steps}
        options["dense"] = {"protocol": protocol, **budget}
    start_time, signals = time.perf_counter(), []
    with ExitStack() as cleanup:
        shape = {"total_steps": spec.steps, "sequence_length": spec.sequence_length}
        tokenizer, monitors = load_tokenizer(get_tokenizer_name(spec)), {}
        for name, extra_options in options.items():
            log_directory = cleanup.enter_context(tempfile.TemporaryDirectory())
            monitors[name] = GeomMonitor(model, texts, tokenizer, log_directory, **shape, **extra_options)
            cleanup.callback(monitors[name].close)
        for step, loss, grad_norm in iter_steps(spec, model, device):
            signals.append(torch.stack([loss, grad_norm]))
            for monitor in monitors.values():
                monitor.step(step, loss, grad_norm)
    losses, grad_norms = torch.stack(signals).T.tolist()
    return {
        "spec": asdict(spec),
        "parameter_count": sum(weight.numel() for weight in model.parameters()),
        "vocab_size": getattr(model, "model", model).config.vocab_size,
        "seconds": time.perf_counter() - start_time,
        "losses": losses,
        "grad_norms": grad_norms,
        "monitors": {name: encode_monitor(monitor) for name, monitor in monitors.items()},
    }
