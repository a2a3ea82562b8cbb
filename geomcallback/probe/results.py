"""What a measurement returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor

from geomcallback.geometry.degeneration import DegenerationProfile, SegmentStatistics, degeneration_profile
from geomcallback.geometry.entropy import ByteEntropy, ResponseEntropy
from geomcallback.geometry.fractal import MIN_SERIES_LENGTH, FractalExponents, fractal_exponents
from geomcallback.geometry.records import CorrelationIntegral, Recurrence
from geomcallback.geometry.recurrences import Decode, StateMap, build_recurrences, nearest_neighbours
from geomcallback.metrics.registry import METRIC_SPECS
from geomcallback.metrics.spec import compute_mean

_FRACTAL_START_POSITION = 64  # earlier tokens have a high surprisal only because they lack context
_AVERAGED_FIELDS = ("corr_dim", "corr_dim_wide", "recurrence_radius", "fit_r2", "hidden_rank", "mean_logit")


@dataclass(frozen=True)
class States:
    """A document's states, kept on request. Row i belongs to token i."""

    vectors: Tensor
    ids: np.ndarray
    distinct: np.ndarray  # the positions that are not repeats
    decode: Decode

    def neighbours(self, position: int, count: int = 10) -> tuple[Recurrence, ...]:
        """Return the `count` states nearest to that at `position`, with their text. Raises IndexError if outside."""
        rows, distances = nearest_neighbours(self.vectors, position, count)
        pairs = np.column_stack([np.full_like(rows, position), rows])
        return build_recurrences(pairs, distances, self.ids, self.decode)

    def along(self, window: int = 256) -> DegenerationProfile:
        """Return the geometry of growing prefixes, and of a moving window of `window` tokens."""
        return degeneration_profile(self.vectors, window, self.distinct)


@dataclass(frozen=True, kw_only=True)
class DocumentResult:
    """One document's values. The geometry is NaN if `problem` says why no fit exists, or if it is `skipped`."""

    source: str
    tokens: int
    joined: bool
    points: int  # states fitted, after repeats were left out
    stride: int
    corr_dim: float
    corr_dim_wide: float
    recurrence_radius: float
    fit_r2: float
    perplexity: float
    problem: str | None
    skipped: bool  # the stride check rejected `stride`, and the token budget did not cover a narrower one
    looping: bool  # whether the text repeats itself; valid for a model of any size or age
    hidden_rank: float
    mean_logit: float
    metrics: Mapping[str, float]  # by name, the values of the specs that have a `compute` function
    byte_entropy: ByteEntropy | None
    degeneration: SegmentStatistics = field(repr=False)
    recurrences: tuple[Recurrence, ...] = field(repr=False)
    integral: CorrelationIntegral | None = field(repr=False)
    surprisal: np.ndarray = field(repr=False, compare=False)  # in nats, of every token but the first
    closest_pairs: np.ndarray = field(repr=False, compare=False)  # all that lie in the fitted range
    states: States | None = field(repr=False, compare=False, default=None)
    state_map: StateMap | None = field(repr=False, compare=False, default=None)

    @property
    def loss(self) -> float:
        """The mean surprisal, in nats."""
        return float(self.surprisal.mean(dtype=np.float64))


@dataclass(frozen=True)
class Sample:
    """One generated continuation, and the statistics of the text that really followed its prompt."""

    prompt: str
    text: str
    generated: SegmentStatistics | None  # None if the model ended its text too soon for a fit
    true: SegmentStatistics
    looping: bool
    entropy: ResponseEntropy | None = field(repr=False)


@dataclass(frozen=True)
class Generation:
    """Means over the generated continuations."""

    samples: tuple[Sample, ...]
    gap: float  # corr_dim_wide of the true continuations minus that of the generated ones
    looping_share: float
    canned_share: float
    bits_per_byte: float  # of the continuations
    density_ratio: float  # their entropy density over their prompts'


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """Means over the documents that have a fit.

    The properties `integral`, `fractal` and `recurrences` give the curve to plot, the fractal exponents and the
    closest pairs.

    Attributes:
        corr_dim: The mean correlation dimension.
        corr_dim_stderr: Its standard error. NaN for one document.
        corr_dim_wide: The same fit over a wider range.
        recurrence_radius: The fit's last radius over the median distance.
        fit_r2: The fit's coefficient of determination.
        perplexity: Pooled over every token but each document's first.
        hidden_rank: The effective rank of the head's inputs.
        mean_logit: The logits' common offset.
        bits_per_byte: The byte entropy of the texts.
        degenerate_share: The fraction of documents that loop; `documents[i].looping` says which.
        metrics: By name, the values of the metrics that have a `compute` function.
        documents: Each document's values, with its `stride`, and a `problem` if it has no fit.
        sets: A measurement for each named set.
        context: The context length that was used.
        route: The head strategy: "factored", "streamed" or "opaque".
        arithmetic: The dtype of the backbone's matrix products; the widest, if documents differ.
        forward_tokens: Every token that the probe ran through the model, checks included.
        head_rank: The effective rank of the head's weights, on the factored route.
        repetition_accuracy: The accuracy of in-context copying, if requested.
        generation: The continuations and their scores, if requested.
    """

    corr_dim: float
    corr_dim_stderr: float
    corr_dim_wide: float
    recurrence_radius: float
    fit_r2: float
    perplexity: float
    hidden_rank: float
    mean_logit: float
    bits_per_byte: float
    degenerate_share: float
    metrics: Mapping[str, float]
    documents: tuple[DocumentResult, ...] = field(repr=False)
    sets: Mapping[str, "Measurement"] = field(repr=False, default_factory=dict)
    context: int | None = None
    route: str = "logits"
    arithmetic: str | None = None
    forward_tokens: int = 0
    head_rank: float = math.nan
    repetition_accuracy: float = math.nan
    generation: Generation | None = field(repr=False, default=None)

    @classmethod
    def from_documents(cls, documents: Sequence[DocumentResult]) -> "Measurement":
        """Return the means over `documents`, with defaults in the fields that describe the probe."""
        measured = [document for document in documents if not document.skipped]
        dimensions = [document.corr_dim for document in measured if document.problem is None]
        stderr = float(np.std(dimensions, ddof=1)) / math.sqrt(len(dimensions)) if len(dimensions) > 1 else math.nan
        specs = [spec for spec in METRIC_SPECS if spec.compute and measured]
        return cls(
            corr_dim_stderr=stderr,
            perplexity=compute_perplexity([document.surprisal for document in documents]),
            bits_per_byte=compute_mean(d.byte_entropy.bits_per_byte for d in documents if d.byte_entropy),
            degenerate_share=compute_mean(document.looping for document in measured),
            metrics={spec.name: float(spec.reduce([d.metrics[spec.name] for d in measured])) for spec in specs},
            documents=tuple(documents),
            **{name: compute_mean(getattr(d, name) for d in measured) for name in _AVERAGED_FIELDS},  # type: ignore[arg-type]
        )

    @property
    def integral(self) -> CorrelationIntegral | None:
        """The correlation integral of the first document that has a fit."""
        return next((document.integral for document in self.documents if document.integral), None)

    @property
    def recurrences(self) -> tuple[Recurrence, ...]:
        """The closest pair of each document."""
        return tuple(document.recurrences[0] for document in self.documents if document.recurrences)

    @cached_property
    def fractal(self) -> FractalExponents | None:
        """The exponents of surprisal, or None if no document has a long enough series that varies."""
        series = [document.surprisal[_FRACTAL_START_POSITION:] for document in self.documents]
        series = [row for row in series if len(row) >= MIN_SERIES_LENGTH and np.isfinite(row).all() and np.ptp(row)]
        return fractal_exponents(series) if series else None


def compute_perplexity(surprisals: Sequence[np.ndarray]) -> float:
    """Return the perplexity over all of `surprisals`. It is capped, as a diverged model's would overflow."""
    return math.exp(min(np.concatenate(surprisals).mean(dtype=np.float64), 700))
