"""One probe: every metric of one model on fixed documents. All interfaces measure through this module."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from geomcallback.config import ProbeConfig
from geomcallback.data.documents import Document
from geomcallback.data.tokenizer import Tokenizer
from geomcallback.models.language_model import LanguageModel
from geomcallback.probe.document_pass import DocumentPass
from geomcallback.probe.documents import prepare_documents
from geomcallback.probe.extras import ExtraGuard
from geomcallback.probe.generation import MAX_PROMPT_COUNT, PROMPT_LENGTH, compare_continuations, continue_prompts
from geomcallback.probe.heads.selection import SAMPLE_LENGTH, select_head
from geomcallback.probe.repetition import build_repetition_windows, check_repetitions, count_repetition_tokens
from geomcallback.probe.results import DocumentResult, Generation, Measurement
from geomcallback.probe.runner import TokenCounter, WindowRunner
from geomcallback.probe.stride_search import SearchSettings
from geomcallback.probe.summary import SummaryOptions
from geomcallback.probe.transfers import copy_to_host
from geomcallback.probe.windows import Window

# From this stride on, pruning saves an accelerator less time than the passes that verify it take.
_MIN_UNPRUNED_STRIDE = 64


@dataclass(frozen=True, kw_only=True)
class ProbeRequest:
    """What one probe is to compute, and what it may cost.

    Attributes:
        repetition: Whether to compute `repetition_accuracy`.
        keep_states: Whether each document's result keeps its states.
        map_first: Whether the first document's result has a `state_map`, unless it is skipped.
        recurrence_count: How many of each document's closest pairs are decoded.
        progress: Is called with the number of finished documents, and of all.
        token_budget: A limit on `forward_tokens`. Every document is run and checked at the widest stride regardless.
            One that needs a narrower stride is refined if that stays within the limit, and is otherwise skipped.
        min_document_count: How many documents are refined whatever that costs, taken from each set in turn.
        previous_strides: Each document's stride in the last probe, from which the checks are batched in fewer passes.
    """

    repetition: bool = False
    keep_states: bool = False
    map_first: bool = False
    recurrence_count: int = 1
    progress: Callable[[int, int], None] | None = None
    token_budget: int | None = None
    min_document_count: int = 0
    previous_strides: tuple[int, ...] = ()


class Probe:
    """Fixed documents and options, with the work that does not depend on the model done once."""

    def __init__(
        self,
        sets: Mapping[str, Sequence[Document]],
        tokenizer: Tokenizer | None,
        context_length: int,
        config: ProbeConfig,
    ) -> None:
        self._tokenizer, self._context_length, self._config = tokenizer, context_length, config
        self._bos = tokenizer.bos if tokenizer else None
        if self._bos is not None and context_length < 2:
            raise ValueError(f"context must be at least 2, as this tokenizer adds a BOS token; got {context_length}")
        config.validate_stride(context_length)
        self._documents = prepare_documents(sets, tokenizer, context_length)
        self._set_sizes = {name: len(documents) for name, documents in sets.items()}
        self._max_document_length = max(len(document.ids) for document in self._documents)
        self._min_id = min(int(document.ids.min()) for document in self._documents)
        self._max_id = max(self._bos or 0, *(int(document.ids.max()) for document in self._documents))
        self._guard = ExtraGuard()

    def validate(self, model: LanguageModel) -> None:
        """Raise TextError if a token id is outside `model`'s vocabulary, or ValueError if the context is too long."""
        model.validate_token_ids(self._min_id, self._max_id)
        if self._context_length > (model.info.max_length or math.inf):
            raise ValueError(
                f"context must be at most the model's maximum length of {model.info.max_length}, "
                f"got {self._context_length}"
            )

    def run(self, model: LanguageModel, request: ProbeRequest) -> Measurement:
        """Measure `model`, and leave its state unchanged. Every process of `model.distributed` must make this call.

        Args:
            model: Any model that passes `validate`. Each call may pass another.
            request: The optional outputs and the budget.

        Returns:
            The same result on every process.

        Raises:
            NonFiniteError: If the model's outputs hold NaN or infinity.
            NoFitError: If the model runs only in bf16, whose rounding is too large.
            RankLostError: If a process fails inside a sharded forward pass.
        """
        self.validate(model)
        with model.isolate_state():
            return self._measure(model, request)

    def _measure(self, model: LanguageModel, request: ProbeRequest) -> Measurement:
        documents = self._documents
        sample = documents[0].ids[: min(SAMPLE_LENGTH, model.info.max_length or SAMPLE_LENGTH)]
        may_prune = model.device.type == "cpu" or min(request.previous_strides, default=1) < _MIN_UNPRUNED_STRIDE
        selection = select_head(model, sample, self._max_document_length, may_prune)
        counter = TokenCounter(selection.forward_tokens)
        runner = WindowRunner(model, selection.head, [document.ids for document in documents], self._bos, counter)
        generation = None
        if self._config.generate:  # before the documents, whose budget is what it leaves
            generation = self._guard.compute("generation", lambda: self._generate(runner), None)
        repetition_windows = build_repetition_windows(self._context_length) if request.repetition else []
        budget = math.inf if request.token_budget is None else request.token_budget
        settings = replace(
            self._build_search_settings(),
            token_limit=budget - count_repetition_tokens(runner, repetition_windows),
            min_document_count=request.min_document_count,
            previous_strides=request.previous_strides,
        )
        options = SummaryOptions(
            keep_states=request.keep_states,
            map_first=request.map_first,
            recurrence_count=request.recurrence_count,
            guard=self._guard,
        )
        document_pass = DocumentPass(runner, settings, options, request.progress)
        results, matmul_dtype = document_pass.measure_with_precision_fallback(documents)
        precise_results = document_pass.remeasure_in_float64(documents, results, selection.sketched_head)
        results |= precise_results
        head_rank, repetition_accuracy = self._measure_model(runner, repetition_windows, matmul_dtype)

        def summarize(set_name: str | None) -> Measurement:
            return replace(
                Measurement.from_documents([results[d.index] for d in documents if set_name in (None, d.set_name)]),
                context=self._context_length,
                route=selection.head.name,
                arithmetic=str(torch.float64 if precise_results else matmul_dtype).removeprefix("torch."),
                head_rank=head_rank,
                repetition_accuracy=repetition_accuracy,
            )

        sets = {name: summarize(name) for name in self._set_sizes if name}
        return replace(summarize(None), sets=sets, generation=generation, forward_tokens=counter.total)

    def _build_search_settings(self) -> SearchSettings:
        return SearchSettings(
            context_length=self._context_length,
            stride=self._config.stride,
            averaged_count=min(self._set_sizes.values()),
        )

    def _measure_model(self, runner: WindowRunner, windows: list[Window], dtype: torch.dtype) -> tuple[float, float]:
        """Return the head's effective rank, and the repetition accuracy on `windows`."""
        distributed, guard = runner.model.distributed, self._guard

        def measure_on_this_process() -> list[float]:
            check = partial(check_repetitions, runner, windows, self._tokenizer, dtype)
            correct_count = guard.compute("repetition_accuracy", check, None) if windows else None
            rank = guard.compute("head_rank", runner.head.compute_weight_rank, None) if distributed.rank == 0 else None
            nan = torch.full((), math.nan, device=runner.model.device)
            return [value.item() for value in copy_to_host([nan if x is None else x for x in (rank, correct_count)])]

        ranks, correct_counts = zip(*distributed.gather(measure_on_this_process), strict=True)
        return ranks[0], sum(correct_counts) / max(1, sum(window.output_count for window in windows))

    def _generate(self, runner: WindowRunner) -> Generation:
        config, tokenizer = self._config, self._tokenizer
        documents = [item.document for item in self._documents[:: -(-len(self._documents) // MAX_PROMPT_COUNT)]]
        prompts = np.stack([document.ids[:PROMPT_LENGTH] for document in documents])
        continuations, token_count = continue_prompts(
            runner.model, prompts, config.generate, self._context_length, config.temperature, tokenizer
        )
        runner.counter.total += token_count

        def measure(texts: list[Document]) -> list[DocumentResult]:
            text_runner = replace(runner, documents=[text.ids for text in texts])
            options = SummaryOptions(recurrence_count=0, guard=self._guard)
            prepared = prepare_documents({"": texts}, tokenizer, self._context_length)
            # The states of a loop are too close for reduced precision.
            results = DocumentPass(text_runner, self._build_search_settings(), options).measure(prepared, torch.float32)
            return [results[index] for index in range(len(texts))]

        return compare_continuations(documents, continuations, tokenizer, measure)
