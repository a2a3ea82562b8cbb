"""In-context copying: whether the model can repeat a random sequence that it has just seen."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from geomcallback.data.tokenizer import Tokenizer
from geomcallback.probe.runner import WindowRunner
from geomcallback.probe.windows import Window

SEQUENCE_COUNT = 32
MAX_SEQUENCE_LENGTH = 32


def build_repetition_windows(context_length: int) -> list[Window]:
    """Return windows that output each sequence's second copy without its first token; none if the context is short."""
    length = min(MAX_SEQUENCE_LENGTH, context_length // 2)
    return [Window(index, 0, 2 * length - 1, length - 1) for index in range(SEQUENCE_COUNT) if length >= 2]


def count_repetition_tokens(runner: WindowRunner, windows: list[Window]) -> int:
    """Return an upper bound on the forward tokens that `check_repetitions` takes."""
    replay_tokens = runner.head.count_replay_tokens(sum(window.output_count for window in windows))
    return sum(window.end + (runner.bos is not None) for window in windows) + replay_tokens


def check_repetitions(
    runner: WindowRunner, windows: list[Window], tokenizer: Tokenizer | None, matmul_dtype: torch.dtype
) -> Tensor:
    """Return how many of this worker's positions in `windows` the model predicts, on the device."""
    vocabulary, vocab_size = runner.head.vocabulary, runner.model.info.input_vocab_size
    is_masked = vocabulary.count < len(vocabulary.mask)
    ids = np.flatnonzero(vocabulary.mask[:vocab_size].cpu().numpy()) if is_masked else np.arange(vocab_size)
    if tokenizer is not None:
        ids = ids[(ids < (tokenizer.size or vocab_size)) & ~np.isin(ids, list(tokenizer.special))]
    # RandomState's stream is frozen, so the sequences are the same under every NumPy.
    sequences = np.random.RandomState(0).choice(ids, (len(windows), windows[0].output_count + 1))
    plan = replace(runner, documents=list(np.tile(sequences, 2))).plan_batches(windows)
    return runner.head.check_predictions(plan, matmul_dtype).sum() * runner.model.distributed.is_leader
