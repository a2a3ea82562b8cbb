"""Continues fixed prompts, and compares the result with the text that really followed them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from geomcallback.config import MIN_CONTINUATION_LENGTH
from geomcallback.data.documents import Document
from geomcallback.data.tokenizer import Tokenizer, format_token_ids
from geomcallback.geometry.entropy import response_entropy
from geomcallback.metrics.spec import compute_mean
from geomcallback.models.language_model import LanguageModel
from geomcallback.probe.results import DocumentResult, Generation, Sample

PROMPT_LENGTH = 32
MAX_PROMPT_COUNT = 8


def continue_prompts(
    model: LanguageModel,
    prompts: np.ndarray,
    new_token_count: int,
    context_length: int,
    temperature: float,
    tokenizer: Tokenizer | None,
) -> tuple[np.ndarray, int]:
    """Return `new_token_count` more tokens for each row of `prompts`, and the forward tokens that this took.

    Each row has its own random numbers, so the result does not depend on the number of workers.
    """
    distributed, bos = model.distributed, tokenizer.bos if tokenizer else None
    # A padded vocabulary has ids that the tokenizer lacks.
    vocab_size = min(model.info.input_vocab_size, (tokenizer.size if tokenizer else None) or math.inf)
    padded_count = math.ceil(len(prompts) / distributed.worker_count) * distributed.worker_count
    rows = np.arange(distributed.worker_index, padded_count, distributed.worker_count)

    def generate() -> tuple[dict[int, np.ndarray], int]:
        ids = torch.from_numpy(prompts[rows % len(prompts)]).to(model.device)
        draws = np.stack([np.random.RandomState(row).rand(new_token_count) for row in rows], axis=1)
        prefix = ids.new_full((len(ids), int(bos is not None)), bos or 0)
        cache, tokens_per_row = None, 0
        for draw in torch.from_numpy(draws).float().to(model.device):
            window = torch.cat([prefix, ids[:, prefix.shape[1] - context_length :]], dim=1)
            tokens_per_row += window.shape[1] if cache is None else 1
            # A cache is valid only until the window begins to slide.
            logits, cache = model.compute_next_logits(window, cache, keep_cache=window.shape[1] < context_length)
            ids = torch.column_stack([ids, _sample_tokens(logits[:, : int(vocab_size)].float(), temperature, draw)])
        return dict(zip(rows.tolist(), ids[:, prompts.shape[1] :].cpu().numpy(), strict=True)), tokens_per_row

    parts = distributed.gather(generate)
    continuations = {row: ids for part, _ in parts for row, ids in part.items()}
    return np.stack([continuations[row] for row in range(len(prompts))]), parts[0][1] * len(prompts)


def _sample_tokens(logits: Tensor, temperature: float, draws: Tensor) -> Tensor:
    if temperature == 0:
        return logits.argmax(1)
    cumulative = (logits / temperature).softmax(1).cumsum(1)
    return (cumulative < draws[:, None] * cumulative[:, -1:]).sum(1).clamp_max(logits.shape[1] - 1)


def compare_continuations(
    documents: Sequence[Document],
    continuations: np.ndarray,
    tokenizer: Tokenizer | None,
    measure: Callable[[list[Document]], list[DocumentResult]],
) -> Generation:
    """Cut each continuation at its first end-of-text token, and compare it with the true one at equal length."""
    decode = tokenizer.decode if tokenizer else format_token_ids
    pairs, truncated = [], []
    for document, ids in zip(documents, continuations, strict=True):
        ends = np.flatnonzero(ids == (tokenizer.eos if tokenizer else None))
        truncated.append(ids[: ends[0]] if len(ends) else ids)
        length = min(PROMPT_LENGTH + max(len(truncated[-1]), MIN_CONTINUATION_LENGTH), len(document.ids))
        generated_ids = np.concatenate([document.ids[:PROMPT_LENGTH], ids])
        pairs += [Document(generated_ids[:length], "generated"), Document(document.ids[:length], "true")]
    results, samples = measure(pairs), []
    for document, ids, generated, true in zip(documents, truncated, results[::2], results[1::2], strict=True):
        prompt, text = decode(document.ids[:PROMPT_LENGTH]), decode(ids)
        statistics = generated.degeneration if len(ids) >= MIN_CONTINUATION_LENGTH else None
        entropy = response_entropy(prompt, text) if tokenizer and len(set(prompt)) > 1 else None
        is_looping = statistics is not None and statistics.is_degenerate_relative_to(true.degeneration)
        samples.append(Sample(prompt, text, statistics, true.degeneration, is_looping, entropy))
    entropies = [sample.entropy for sample in samples if sample.entropy]
    return Generation(
        samples=tuple(samples),
        gap=compute_mean(s.true.corr_dim_wide - s.generated.corr_dim_wide for s in samples if s.generated),
        looping_share=compute_mean(sample.looping for sample in samples),
        canned_share=compute_mean(entropy.canned for entropy in entropies),
        bits_per_byte=compute_mean(entropy.response.bits_per_byte for entropy in entropies),
        density_ratio=compute_mean(entropy.ratio for entropy in entropies),
    )
