"""Decides which documents to check or refine next, within a token budget. Runs no model."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from geomcallback.probe.documents import ProbeDocument
from geomcallback.probe.stride import (
    MIN_AVERAGED_COUNT,
    count_check_windows,
    get_widest_stride,
    plan_check_rounds,
    select_safe_stride,
)
from geomcallback.probe.windows import count_windows

# If skipping leaves fewer documents than this, their mean errs too much under any limit above the base limit.
_MIN_RELAXED_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """The constraints on the search over one group of documents."""

    context_length: int
    stride: int | str
    averaged_count: int  # the size of the smallest set
    token_limit: float = math.inf  # on the probe's total forward tokens, when this group is done
    min_document_count: int = 0
    measured_counts: Mapping[str, int] = field(default_factory=dict)  # by set, in earlier groups
    previous_strides: tuple[int, ...] = ()  # by document index


@dataclass(frozen=True)
class SearchRound:
    """Work by document index. At most one of the two is non-empty, and neither when the search has ended."""

    checks: dict[int, list[int]]  # the strides whose displacement is to be measured
    refinements: dict[int, int]  # the narrower stride to which windows are to be added


class StrideSearch:
    """Narrows each document's stride from the widest, until its displacement is within the limits.

    Attributes:
        strides: By document index, the stride of the windows that have run.
        scales: By document index, the distance scale of the latest fit. The caller updates it.
    """

    def __init__(self, documents: Sequence[ProbeDocument], settings: SearchSettings, replay_tokens: int = 0) -> None:
        self._documents, self._settings = {document.index: document for document in documents}, settings
        self._averaged_count, self._replay_tokens = settings.averaged_count, replay_tokens
        self.strides = {document.index: get_initial_stride(document, settings) for document in documents}
        self.scales: dict[int, float] = {}
        self._may_relax = True
        checked = [index for index, stride in self.strides.items() if stride > 1 and settings.stride == "auto"]
        self._rounds = {index: plan_check_rounds(self.strides[index], settings.averaged_count) for index in checked}
        self._displacements: dict[int, dict[int, float]] = {index: {} for index in checked}
        self._prefetched: dict[int, dict[int, float]] = {index: {} for index in checked}

    def plan_first_checks(self, spent_tokens: int, are_passes_costly: bool) -> dict[int, list[int]]:
        """Return the strides to check in the same pass as the widest windows.

        These are the widest, and those that the search will probably ask for, judging by the previous strides. The
        search sees a result only when it asks, so the previous strides change the number of passes and not the outcome.
        """
        checks = {index: list(rounds[0]) for index, rounds in self._rounds.items()}
        available = self._settings.token_limit - spent_tokens
        available -= sum(
            count_first_pass_tokens(d, self._settings) + self._replay_tokens for d in self._documents.values()
        )
        previous_strides = self._settings.previous_strides
        for index, rounds in self._rounds.items():
            previous = previous_strides[index] if index < len(previous_strides) else math.inf
            # The widest stride may or may not have needed the second round, so that guess can waste a window.
            is_second_likely = previous < self.strides[index] or (previous < math.inf and are_passes_costly)
            for number, strides in enumerate(rounds[1:]):
                is_likely = is_second_likely if number == 0 else 2 * previous in strides or previous in strides
                cost = self._count_check_tokens(index, strides)
                if is_likely and cost <= available:
                    checks[index] += strides
                    available -= cost
        return checks

    def record_displacements(self, displacements: Mapping[int, Mapping[int, float]]) -> None:
        """Store the results of checks, by document index and stride."""
        for index, by_stride in displacements.items():
            self._prefetched[index] |= by_stride

    def plan_round(self, spent_tokens: int) -> SearchRound:
        """Return the next work, and assume that it will be done."""
        while True:
            rejected = self.find_rejected()
            if self._reveal_prefetched(rejected):
                continue
            admitted = self._admit(rejected, self._settings.token_limit - spent_tokens)
            # A safe stride is known to be the widest only once the next one has failed, so checks come first.
            if checks := {i: self._rounds[i][0] for i in admitted if self._needs_check(i, rejected[i])}:
                return SearchRound(checks, {})
            if admitted or not self._tighten_limits(rejected):
                refinements = {index: rejected[index] for index in admitted}
                self.strides |= refinements
                self._prefetched |= {index: {} for index in refinements}  # they were relative to the old stride
                return SearchRound({}, refinements)

    def find_rejected(self) -> dict[int, int]:
        """Return the widest stride known to be safe, for each document whose current stride is not."""
        safe = {index: self._select_stride(index, known) for index, known in self._displacements.items()}
        return {index: stride for index, stride in safe.items() if stride < self.strides[index]}

    def _select_stride(self, index: int, displacements: Mapping[int, float]) -> int:
        lengths = self._settings.context_length, len(self._documents[index].ids)
        return select_safe_stride(displacements, self.scales[index], *lengths, self._averaged_count, self._may_relax)

    def _needs_check(self, index: int, safe_stride: int) -> bool:
        return bool(self._rounds[index]) and 2 * safe_stride not in self._displacements[index]

    def _reveal_prefetched(self, rejected: Mapping[int, int]) -> bool:
        """Complete the next round of each document that needs one and has its results. Returns whether any did."""
        has_revealed = False
        for index, safe_stride in rejected.items():
            rounds, prefetched = self._rounds[index], self._prefetched[index]
            if self._needs_check(index, safe_stride) and rounds[0][0] in prefetched:
                self._displacements[index] |= {stride: prefetched[stride] for stride in rounds.pop(0)}
                has_revealed = True
        return has_revealed

    def _admit(self, rejected: Mapping[int, int], available_tokens: float) -> list[int]:
        """Return the documents to work on: those needed for the minimum count, and then those that fit the budget."""
        # A check that can accept the current stride is no refinement, and runs whatever the budget.
        undecided = [i for i, safe in rejected.items() if self._predict_stride(i, safe) == self.strides[i]]
        if undecided and available_tokens < math.inf:
            return undecided
        required_count = self._settings.min_document_count - self._count_accepted(rejected).total()
        admitted: list[int] = []
        for index, safe_stride in rejected.items():
            cost = self._estimate_remaining_tokens(index, safe_stride)
            if len(admitted) < required_count or cost <= available_tokens:
                admitted.append(index)
                available_tokens -= cost
        return admitted

    def _predict_stride(self, index: int, safe_stride: int) -> int:
        """Return the stride at which the search will probably end. Unchecked displacements are interpolated."""
        if not self._needs_check(index, safe_stride):
            return safe_stride
        known = sorted(({1: 0.0} | self._displacements[index]).items())
        powers = np.arange(1, self.strides[index].bit_length())
        guesses = np.interp(powers, np.log2([stride for stride, _ in known]), [value for _, value in known])
        return self._select_stride(index, dict(zip((2**powers).tolist(), guesses.tolist(), strict=True)))

    def _estimate_remaining_tokens(self, index: int, safe_stride: int) -> int:
        """Return the cost of the next round of checks, if one is needed, and of the refinement."""
        document, strides = self._documents[index], (self._predict_stride(index, safe_stride), self.strides[index])
        narrow, wide = (count_windows(len(document.ids), document.span, stride) for stride in strides)
        checked = self._rounds[index][0] if self._needs_check(index, safe_stride) else []
        refinement_tokens = (narrow - wide) * self._settings.context_length
        return self._count_check_tokens(index, checked) + refinement_tokens + self._replay_tokens

    def _count_check_tokens(self, index: int, strides: Sequence[int]) -> int:
        return len(strides) * count_check_windows(self.strides[index]) * self._settings.context_length

    def _count_accepted(self, rejected: Mapping[int, int]) -> Counter[str]:
        names = (document.set_name for index, document in self._documents.items() if index not in rejected)
        return Counter(names) + Counter(self._settings.measured_counts)

    def _tighten_limits(self, rejected: Mapping[int, int]) -> bool:
        """Apply the limits of the smallest mean that skipping `rejected` leaves. Returns whether they changed."""
        if self._settings.token_limit == math.inf:
            return False
        old_limits = self._averaged_count < MIN_AVERAGED_COUNT, self._may_relax
        count = min(self._count_accepted(rejected).values(), default=self._averaged_count)
        self._averaged_count = min(self._averaged_count, count)
        self._may_relax &= not rejected or count >= _MIN_RELAXED_COUNT
        return old_limits != (self._averaged_count < MIN_AVERAGED_COUNT, self._may_relax)


def get_initial_stride(document: ProbeDocument, settings: SearchSettings) -> int:
    """Return the stride of a document's first pass."""
    if len(document.ids) <= document.span:
        return 1
    is_auto = settings.stride == "auto"
    return get_widest_stride(settings.context_length, len(document.ids)) if is_auto else int(settings.stride)


def count_first_pass_tokens(document: ProbeDocument, settings: SearchSettings) -> int:
    """Return an upper bound on the tokens of a document's widest windows and their check, which always run."""
    stride = get_initial_stride(document, settings)
    check_count = count_check_windows(stride) if stride > 1 and settings.stride == "auto" else 0
    window_count = count_windows(len(document.ids), document.span, stride) + check_count
    return window_count * min(settings.context_length, len(document.ids) + 1)
