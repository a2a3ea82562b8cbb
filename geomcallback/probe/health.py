"""The health check: one small forward pass that reads the signals which move before the loss does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from geomcallback.data.documents import Document
from geomcallback.errors import TextError
from geomcallback.models.attention import AttentionObserver, compute_softmax_entropy
from geomcallback.models.language_model import LanguageModel

# A `causality_leak` above this is a leak. Causal models give 0, because rounding and noise are subtracted.
CAUSALITY_LEAK_THRESHOLD = 1e-3

_DOCUMENT_COUNT = 2
_MAX_LOGIT_COUNT = 2**28  # in one forward pass (1 GiB), which always has room for two rows
_CPU_CHUNK_ELEMENTS = 2**19  # logits reduced at once
_GPU_CHUNK_ELEMENTS = 2**24
_MASKED_LOGIT = -3e4  # this far below its position's maximum, a logit stands for minus infinity
_ROUNDING_ERROR = 16 * torch.finfo(torch.float32).eps  # of a logit, relative to the logits' magnitude
_COMPARED_COLUMN_COUNT = 2048  # evenly spaced vocabulary entries, on which displacements are measured
_NOISE_FACTOR = 2  # multiples of the largest displacement between identical rows that do not count as a leak


@dataclass(frozen=True, kw_only=True)
class HealthResult:
    """The signals of one health check. A signal that does not exist, or that NaN outputs prevent, is NaN.

    Attributes:
        held_out_loss: Mean next-token cross-entropy, in nats.
        predictive_entropy: Mean entropy of the next-token distribution at the same positions, in nats.
        max_attention_logit: The largest input of any attention softmax.
        attention_layer: The index, in the forward pass, of the attention call with that logit; None if it is NaN.
        attention_entropy: Mean entropy of the attention weights over calls, heads and positions, in nats.
        mean_logit: Mean output logit, without vocabulary entries that the model masks.
        top_logit: The largest output logit of a position, averaged over positions.
        logit_std: Standard deviation of one position's logits over the vocabulary, averaged over positions.
        causality_leak: Displacement of earlier predictions when later tokens change, as a fraction of the
            displacement at the changed positions. Compare it with `CAUSALITY_LEAK_THRESHOLD`.
        forward_tokens: Tokens that this check passed through the model.
    """

    held_out_loss: float
    predictive_entropy: float
    max_attention_logit: float
    attention_layer: int | None
    attention_entropy: float
    mean_logit: float
    top_logit: float
    logit_std: float
    causality_leak: float
    forward_tokens: int


class HealthChecker:
    """Runs health checks on fixed rows from the start of the first two documents.

    Args:
        documents: The held-out documents.
        bos: The token id that starts each row, or None.
        row_length: The maximum length of a row, `bos` included.
        token_count: The approximate number of document tokens to use.

    Raises:
        ValueError: If `row_length` or `token_count` leaves a row fewer than two tokens.
        TextError: If there is no document, or one of the first two has fewer than two tokens.
    """

    def __init__(
        self, documents: Sequence[Document], bos: int | None, row_length: int, token_count: int = 1024
    ) -> None:
        self._prefix_length = int(bos is not None)
        rows = _build_rows(documents[:_DOCUMENT_COUNT], bos, row_length, token_count)
        length = rows.shape[1] - self._prefix_length
        self._change_index = self._prefix_length + length // 2
        self._ids = np.vstack([self._change_tokens(rows[0], self._change_index), rows])
        self._confirmation_index = self._prefix_length + length * 2 // 3
        self._confirmation_ids = np.stack([self._change_tokens(rows[-1], self._confirmation_index), rows[-1], rows[-1]])

    @property
    def forward_tokens(self) -> int:
        """The tokens that one check passes through a causal model. Confirming a leak takes three more rows."""
        return self._ids.size

    def run(self, model: LanguageModel) -> HealthResult:
        """Check `model` and leave its state unchanged. Every rank must call this, and gets the same result.

        Raises:
            TextError: If a token id is outside the model's vocabulary.
        """
        model.validate_token_ids(int(self._ids.min()), int(self._ids.max()))
        with model.isolate_state():
            result = _merge_ranks(model.distributed.gather(lambda: self._measure(model)))
            if not result.causality_leak > CAUSALITY_LEAK_THRESHOLD:
                return result
            # Rounding can flip a router's choice of expert, and some models are random even in evaluation
            # mode. A real leak also shows at another position, and exceeds the noise between identical rows.
            confirmed_leak = model.distributed.gather(lambda: self._confirm_leak(model))[0]
        return replace(
            result,
            causality_leak=min(result.causality_leak, confirmed_leak),
            forward_tokens=self.forward_tokens + self._confirmation_ids.size,
        )

    def _change_tokens(self, row: np.ndarray, start: int) -> np.ndarray:
        """Return `row` with a different valid token id at every index from `start` on."""
        # Copies of the earlier tokens. Uniform attention would not show a permutation of the later ones.
        original = row[start:]
        copied = np.resize(row[self._prefix_length : start], len(original))
        return np.concatenate([row[:start], np.where(copied == original, np.abs(original - 1), copied)])

    def _measure(self, model: LanguageModel) -> HealthResult:
        ids = torch.from_numpy(self._ids).to(model.device, non_blocking=True)
        batch_size = max(2, _MAX_LOGIT_COUNT // (ids.shape[1] * model.info.vocab_size))
        batches = ids.split(batch_size)
        table = torch.stack([self._measure_batch(model, batch, index == 0) for index, batch in enumerate(batches)])
        logit_sums, leaks, maxima, layers, entropy_sums = np.hsplit(table.cpu().double().numpy(), [5, 6, 7, 8])
        loss, entropy, mean_logit, top_logit, logit_std = (logit_sums.sum(0) / (len(ids) - 1)).tolist()
        return HealthResult(
            held_out_loss=loss,
            predictive_entropy=entropy,
            max_attention_logit=float(maxima.max()),
            attention_layer=None if np.isnan(maxima).any() else int(layers[maxima.argmax(), 0]),
            attention_entropy=float(entropy_sums.sum() / len(ids)),
            mean_logit=mean_logit,
            top_logit=top_logit,
            logit_std=logit_std,
            causality_leak=float(leaks[0, 0]),
            forward_tokens=self.forward_tokens,
        )

    def _measure_batch(self, model: LanguageModel, ids: Tensor, has_changed_row: bool) -> Tensor:
        """Return the five row statistics summed over rows, the leak, and the three attention values."""
        observer = AttentionObserver()
        logits = model.compute_logits(ids, matmul_dtype=torch.float32, observer=observer)
        attention = observer.get_statistics(logits.device)
        missing = attention.new_full((1, 2), math.nan)
        maxima, entropies = (attention if len(attention) else missing).unbind(1)
        start, leak = self._prefix_length, missing[0, 0]
        if has_changed_row:
            leak = _compute_leak(_compute_displacements(logits[0], logits[1]), self._change_index)
            logits, ids = logits[1:], ids[1:]
        rows = [_compute_row_statistics(row[start:], row_ids[start:]) for row, row_ids in zip(logits, ids, strict=True)]
        others = leak, maxima.max(), maxima.argmax().float(), entropies.mean() * (len(ids) + has_changed_row)
        return torch.cat([torch.stack(rows).sum(0), torch.stack(others)])

    def _confirm_leak(self, model: LanguageModel) -> float:
        ids = torch.from_numpy(self._confirmation_ids)
        changed, original, repeated = model.compute_logits(ids, matmul_dtype=torch.float32)
        index = self._confirmation_index
        noise = _compute_displacements(repeated[:index], original[:index]).max()
        displacements = _compute_displacements(changed, original)
        displacements[:index].sub_(_NOISE_FACTOR * noise).clamp_min_(0)
        return float(_compute_leak(displacements, index))


def _build_rows(documents: Sequence[Document], bos: int | None, row_length: int, token_count: int) -> np.ndarray:
    """Return [row_count, length] token ids. All rows have one length, so that none needs padding."""
    prefix = np.array([] if bos is None else [bos], dtype=np.int64)
    lengths = [len(document.ids) for document in documents]
    if min(lengths, default=0) < 2:
        raise TextError(f"a health check needs documents of at least 2 tokens, but their lengths are {lengths}")
    if row_length < len(prefix) + 2:
        raise ValueError(f"row_length must be at least {len(prefix) + 2}, but is {row_length}")
    if token_count < 2 * len(documents):
        raise ValueError(f"token_count must be at least {2 * len(documents)}, but is {token_count}")
    tokens_per_document = token_count // len(documents)
    length = min(row_length - len(prefix), tokens_per_document, *lengths)
    return np.stack(
        [
            np.concatenate([prefix, document.ids[index * length : (index + 1) * length].astype(np.int64)])
            for document in documents
            for index in range(min(round(tokens_per_document / length), len(document.ids) // length))
        ]
    )


def _shift_logits(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return finite float32 `logits` [positions, vocab_size] less each position's maximum, and those maxima."""
    maxima = logits.amax(1).float()
    return (logits - maxima[:, None]).float().clamp_min_(_MASKED_LOGIT), maxima


def _compute_row_statistics(logits: Tensor, ids: Tensor) -> Tensor:
    """Return the means over positions of the loss, the entropy, and the logits' mean, maximum and deviation."""
    table = logits.new_empty(len(ids), 5, dtype=torch.float32)
    size = max(1, (_CPU_CHUNK_ELEMENTS if logits.is_cpu else _GPU_CHUNK_ELEMENTS) // logits.shape[1])
    for chunk, targets, output in zip(logits.split(size), ids.roll(-1).split(size), table.split(size), strict=True):
        shifted, maxima = _shift_logits(chunk)
        is_unmasked = shifted.amin(0) != _MASKED_LOGIT
        weights = is_unmasked / is_unmasked.sum(dtype=torch.float32)
        mean = shifted @ weights
        variance = (shifted - mean[:, None]).square_() @ weights
        target_logits = chunk.gather(1, targets[:, None])[:, 0] - maxima
        log_total, entropy = compute_softmax_entropy(shifted)
        output.copy_(torch.stack([log_total - target_logits, entropy, mean + maxima, maxima, variance.sqrt()], dim=1))
    return torch.cat([table[:-1, :2].mean(0), table[:, 2:].mean(0)])  # the last position has no target


def _compute_displacements(first: Tensor, second: Tensor) -> Tensor:
    """Return each position's root-mean-square difference between two rows of centred logits, less rounding."""
    step = -(-first.shape[1] // _COMPARED_COLUMN_COUNT)
    (left, maxima), (right, _) = _shift_logits(first[:, ::step]), _shift_logits(second[:, ::step])
    difference = left.sub_(right)
    displacements = difference.sub_(difference.mean(1, keepdim=True)).square_().mean(1).sqrt_()
    return displacements.sub_(_ROUNDING_ERROR * (maxima.abs() + 1)).clamp_min_(0)


def _compute_leak(displacements: Tensor, change_index: int) -> Tensor:
    """A model that has learned to read the next token moves only the last unchanged position, so it counts alone."""
    earlier = torch.maximum(displacements[:change_index].mean(), displacements[change_index - 1])
    return earlier / displacements[change_index:].mean().clamp_min(_ROUNDING_ERROR)


def _merge_ranks(results: Sequence[HealthResult]) -> HealthResult:
    """Return rank 0's result with the attention values of all ranks, as tensor parallelism splits the heads."""
    largest = results[int(np.argmax([result.max_attention_logit for result in results]))]
    return replace(
        results[0],
        max_attention_logit=largest.max_attention_logit,
        attention_layer=largest.attention_layer,
        attention_entropy=float(np.mean([result.attention_entropy for result in results])),
    )
