"""Measures documents in groups that fit memory, at the lowest precision that is accurate enough."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import torch

from geomcallback.errors import NoFitError, NonFiniteError
from geomcallback.models import precision
from geomcallback.probe.documents import ProbeDocument, interleave_sets
from geomcallback.probe.heads.base import HeadStrategy
from geomcallback.probe.results import DocumentResult
from geomcallback.probe.runner import WindowRunner
from geomcallback.probe.stride_search import SearchSettings, count_first_pass_tokens
from geomcallback.probe.summary import SummaryOptions, is_rejected_for_rounding, summarize_trajectories
from geomcallback.probe.trajectory_builder import PRECISION_DISPLACEMENT_LIMIT, ReducedPrecisionError, TrajectoryBuilder

# A group's feature table has at most this many elements: the standard protocol's, at a hidden size of 4,096.
_MAX_TABLE_ELEMENTS = 8 * 2048 * 4100
_MIN_GROUP_TOKENS = 8192
_PROGRESS_GROUP_TOKENS = 16384  # the limit when progress is reported


@dataclass(frozen=True)
class DocumentPass:
    """The settings with which one probe measures documents. Results are by document index."""

    runner: WindowRunner
    settings: SearchSettings
    options: SummaryOptions
    progress: Callable[[int, int], None] | None = None

    def measure_with_precision_fallback(
        self, documents: Sequence[ProbeDocument]
    ) -> tuple[dict[int, DocumentResult], torch.dtype]:
        """Measure with reduced-precision matmuls where the device has them, and again in float32 if those fail.

        Returns:
            The results, and the matmul dtype that gave them.

        Raises:
            NoFitError: If the model requires 16-bit activations, and their rounding is over the limit.
        """
        model = self.runner.model
        # If the model requires bf16, linear layers are rounded to bf16 too. The difference from a pass with float32
        # linear layers then estimates the model's own rounding error. float16 would change too few values for that.
        requires_16_bits = model.info.requires_16_bit_activations
        dtype = torch.bfloat16 if requires_16_bits else precision.get_reduced_precision_dtype(model.device)
        if dtype is not None:
            try:
                return self.measure(documents, dtype), dtype
            except ReducedPrecisionError as error:
                if requires_16_bits:
                    raise NoFitError(
                        f"the model runs only in bf16, whose rounding displaces states by {error.ratio:.1%} of the "
                        f"distance between the closest (limit: {PRECISION_DISPLACEMENT_LIMIT:.0%}), and would be "
                        "measured as dimension. Use an implementation that supports float32, through forward="
                    ) from None
            except NonFiniteError:
                pass  # float16 can overflow where float32 does not
        return self.measure(documents, torch.float32), torch.float32

    def remeasure_in_float64(
        self, documents: Sequence[ProbeDocument], results: Mapping[int, DocumentResult], head: HeadStrategy
    ) -> dict[int, DocumentResult]:
        """Return new results for the documents whose closest states are too close for float32 to resolve."""
        model = self.runner.model
        rounded = [document for document in documents if is_rejected_for_rounding(results[document.index])]
        # A sharded model could not recover from an operator that lacks float64.
        if not rounded or model.is_sharded or model.info.requires_16_bit_activations:
            return {}
        kept = [d for d in documents if d not in rounded and not results[d.index].skipped]
        settings = replace(self.settings, measured_counts=Counter(document.set_name for document in kept))
        precise = DocumentPass(replace(self.runner, head=head), settings, self.options)
        return self.options.guard.compute("states in float64", lambda: precise.measure(rounded, torch.float64), {})

    def measure(self, documents: Sequence[ProbeDocument], matmul_dtype: torch.dtype) -> dict[int, DocumentResult]:
        """Measure `documents` with matmuls in `matmul_dtype`."""
        runner, settings = self.runner, self.settings
        results: dict[int, DocumentResult] = {}
        measured_counts = Counter(settings.measured_counts)
        pending = list(interleave_sets(documents))
        for group in batched(pending.copy(), self._get_group_size(documents, matmul_dtype)):
            del pending[: len(group)]
            reserved_tokens = sum(count_first_pass_tokens(document, settings) for document in pending)
            limits = replace(
                settings, token_limit=settings.token_limit - reserved_tokens, measured_counts=measured_counts
            )
            results |= self._measure_group(TrajectoryBuilder(runner, group, limits, matmul_dtype))
            measured_counts.update(document.set_name for document in group if not results[document.index].skipped)
            if self.progress:
                self.progress(len(results), len(documents))
        return results

    def _measure_group(self, builder: TrajectoryBuilder) -> dict[int, DocumentResult]:
        built = builder.build()
        parts = self.runner.model.distributed.gather(lambda: summarize_trajectories(*built, self.options))
        return {index: result for part in parts for index, result in part.items()}

    def _get_group_size(self, documents: Sequence[ProbeDocument], matmul_dtype: torch.dtype) -> int:
        token_count = max(_MIN_GROUP_TOKENS, _MAX_TABLE_ELEMENTS // self.runner.head.column_count)
        token_count = min(token_count, _PROGRESS_GROUP_TOKENS) if self.progress else token_count
        token_count //= 2 if matmul_dtype == torch.float64 else 1
        length = max(len(document.ids) for document in documents)
        return self.runner.model.distributed.world_size * max(1, token_count // length)
