"""Measuring outside a training run."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from geomcallback.config import ForwardFunction, ProbeConfig
from geomcallback.data.documents import Document
from geomcallback.errors import NoFitError, NonFiniteError, TextError
from geomcallback.geometry.degeneration import DegenerationProfile
from geomcallback.geometry.dimension import find_distinct_rows, is_all_finite, to_matrix
from geomcallback.models.logits import find_unmasked_columns
from geomcallback.probe.documents import ProbeDocument
from geomcallback.probe.logit_features import LogitFeatures, LogitSketch, VocabularyMask, view_sketch_states
from geomcallback.probe.probe import ProbeRequest
from geomcallback.probe.results import Measurement
from geomcallback.probe.session import MeasurementSession
from geomcallback.probe.summary import SummaryOptions, summarize_trajectories
from geomcallback.probe.trajectory import fit_trajectories
from geomkernels import concatenate_chunks

logger = logging.getLogger("geomcallback")
_MAX_SCORED_TOKENS = 2**17
_RECURRENCE_COUNT = 10


def measure(
    model: nn.Module,
    texts: object,
    tokenizer: object = None,
    documents: int | None = None,
    tokens: int = 4096,
    context: int = 512,
    stride: int | str = "auto",
    *,
    field: str | None = None,
    encoding: str = "utf-8",
    token_dtype: str | None = None,
    forward: ForwardFunction | str | None = None,
    repetition: bool = False,
    generate: int = 0,
    temperature: float = 0.7,
    keep_states: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Measurement:
    """Measure a causal language model on texts, and leave its state unchanged.

    Args:
        model: A Transformers model, a LightningModule around one, or a module from token ids to logits.
        texts: Paths, strings, token ids or a data set, or a dict of those by set name. See `docs/texts.md`.
        tokenizer: An object or a name. Defaults to `model.tokenizer`, then to the one saved with the model.
        documents: The most documents to take from each set.
        tokens: The most tokens to take from each document.
        context: The window's length in tokens, capped at the model's maximum length.
        stride: The states taken from each window, or "auto". 1 is the definition.
        field: The column or key that holds the text.
        encoding: The encoding of text files.
        token_dtype: The dtype of the ids in a `.bin` file.
        forward: A function `(model, input_ids) -> logits`, or "MODULE:FUNCTION", for a call that cannot be derived.
        repetition: Whether to compute `repetition_accuracy`.
        generate: How many tokens to generate from each of up to eight prompts, for `generation`.
        temperature: The sampling temperature; 0 is greedy.
        keep_states: Whether each document's result keeps its states.
        progress: Is called with the number of finished documents, and of all.

    Returns:
        The means over documents, and each document's values.

    Raises:
        NoFitError: If no document of a set has a fit. `NonFiniteError` if the outputs hold NaN or infinity.
        TextError: If the texts cannot be read, or hold ids outside the model's vocabulary.
        UnsupportedModelError: If the model cannot be measured.
        ValueError: If an option is out of range.
    """
    config = ProbeConfig(
        documents=documents,
        tokens=tokens,
        context=context,
        stride=stride,
        field=field,
        encoding=encoding,
        token_dtype=token_dtype,
        forward=forward,
        generate=generate,
        temperature=temperature,
    )
    session = MeasurementSession(model, tokenizer, forward)
    request = ProbeRequest(
        repetition=repetition, keep_states=keep_states, recurrence_count=_RECURRENCE_COUNT, progress=progress
    )
    result = session.run_probe(session.read_sets(texts, config), config, request)
    for part in result.sets.values() or [result]:
        unfitted = [document for document in part.documents if document.problem]
        if len(unfitted) == len(part.documents):
            raise NoFitError(f"{unfitted[0].source}: {unfitted[0].problem}")
        for document in unfitted:
            logger.warning("the mean leaves out %s: %s", document.source, document.problem)
    return result


def score_text(
    model: nn.Module,
    text: object,
    tokenizer: object = None,
    *,
    context: int = 512,
    window: int = 256,
    forward: ForwardFunction | str | None = None,
) -> DegenerationProfile:
    """Score one text for degeneration, as a whole and along its length, from one pass over the model.

    Args:
        model: A causal language model.
        text: The text, in any form that `measure` takes.
        tokenizer: An object or a name. Defaults to the model's own.
        context: The model's window length in tokens.
        window: The length of each scored segment in tokens.
        forward: As in `measure`.

    Returns:
        The statistics of the whole, of growing prefixes and of moving windows.

    Raises:
        TextError: If the text cannot be read, or has over 131,072 tokens.
        UnsupportedModelError: If the model cannot be measured.
    """
    session = MeasurementSession(model, tokenizer, forward)
    config = ProbeConfig(documents=1, tokens=_MAX_SCORED_TOKENS + 1, context=context)
    sets = session.read_sets(text, config)
    if any(len(document.ids) > _MAX_SCORED_TOKENS for documents in sets.values() for document in documents):
        raise TextError(f"text must have at most {_MAX_SCORED_TOKENS:,} tokens; score a longer one in parts")
    # A loop's states are so close that "auto" would take exact windows, which the classification does not need.
    config = replace(config, stride=max(1, session.get_context_length(config) // 4))
    states = session.run_probe(sets, config, ProbeRequest(keep_states=True)).documents[0].states
    assert states is not None
    return states.along(window)


def measure_logits(logits: Tensor | ArrayLike | Sequence[Tensor], ids: Tensor | ArrayLike | None = None) -> Measurement:
    """Measure one document from its logits.

    Args:
        logits: An [N, V] or [1, N, V] tensor or array of any float dtype. Row i follows the token `ids[i]`.
        ids: The N token ids. Without them, perplexity is NaN.

    Returns:
        The measurement of that one document.

    Raises:
        NoFitError: If no fit exists, or the logits' rounding would be measured as dimension.
        NonFiniteError: If the logits hold NaN, or infinity in only some rows of a column.
        ValueError: If a shape or an id is wrong.
    """
    has_batch_axis = isinstance(logits, (Tensor, np.ndarray)) and logits.ndim == 3 and len(logits) == 1
    matrix = to_matrix(logits[0] if has_batch_axis else logits, "logits")  # type: ignore[index]
    row_count, vocab_size = matrix.shape
    tokens = np.zeros(row_count, dtype=np.int64) if ids is None else torch.as_tensor(ids).cpu().numpy().ravel()
    if len(tokens) != row_count or tokens.dtype.kind not in "iu":
        raise ValueError(
            f"ids must be {row_count} integers, one for each row of logits, got {len(tokens)} of {tokens.dtype}"
        )
    if tokens.min() < 0 or tokens.max() >= vocab_size:
        raise ValueError(
            f"ids must be from 0 to {vocab_size - 1}, the columns of logits, got {tokens.min()} to {tokens.max()}"
        )
    chunks = matrix.split(max(16, 2**21 // vocab_size))
    mask = find_unmasked_columns(chunks[0])
    for chunk in chunks[1:] if not mask.all() else ():
        mask |= find_unmasked_columns(chunk)
    sketch = LogitSketch(VocabularyMask(mask, int(mask.sum())), row_count)
    targets = torch.from_numpy(np.roll(tokens, -1)).to(matrix.device, torch.int64).split(len(chunks[0]))
    with torch.no_grad():
        features = LogitFeatures.unpack(concatenate_chunks(map(sketch.extract_features, chunks, targets), row_count), 0)
        if ids is None:
            features.surprisal.fill_(math.nan)
        if not is_all_finite(states := view_sketch_states(features)):
            raise NonFiniteError("the logits are not finite: they hold NaN, or infinity in only some rows")
        document = ProbeDocument(Document(tokens, "the logits"), has_ids=ids is not None)
        trajectories = fit_trajectories([document], [states], [features], [find_distinct_rows(states)])
        (result,) = summarize_trajectories(trajectories, {0: 1}, set(), SummaryOptions()).values()
    if result.problem:
        raise NoFitError(result.problem)
    return Measurement.from_documents([result])
