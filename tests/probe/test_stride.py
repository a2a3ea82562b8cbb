import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from geomcallback import measure
from geomcallback.data.documents import Document
from geomcallback.distributed import DistributedContext
from geomcallback.probe.documents import interleave_sets, prepare_documents
from geomcallback.probe.stride import plan_check_rounds, select_safe_stride
from geomcallback.probe.stride_search import SearchSettings, StrideSearch
from geomcallback.probe.windows import BatchPlan, build_windows, count_windows, find_first_occurrences
from tests.models import build_tiny_model, generate_markov_ids

CONTEXT, LENGTH = 512, 2048
STRIDES = [2**power for power in range(9)]


@given(st.integers(1, 500), st.integers(2, 100), st.data())
def test_windows_output_each_position_once_with_enough_context(length, span, data):
    stride = data.draw(st.integers(1, span // 2))
    windows = build_windows(0, length, span, stride)
    outputs = [(window, p) for window in windows for p in range(window.end - window.output_count, window.end)]
    assert [position for _, position in outputs] == list(range(length))
    assert count_windows(length, span, stride) == len(windows)
    for window, position in outputs:
        assert min(position + 1, span - stride + 1) <= position + 1 - window.start <= span


@given(st.lists(st.integers(2, 60), min_size=1, max_size=4), st.integers(1, 5), st.integers(1, 4), st.integers(1, 99))
def test_batch_plan_covers_each_position_once_in_equally_many_batches(lengths, worker_count, stride, batch_tokens):
    documents = [100 * index + np.arange(length) for index, length in enumerate(lengths)]
    windows = [window for index, length in enumerate(lengths) for window in build_windows(index, length, 8, stride)]
    outputs, batch_counts = [], set()
    for worker in range(worker_count):
        distributed = DistributedContext(worker, worker_count, tuple(range(worker_count)), worker)
        plan = BatchPlan(documents, windows, None, distributed, torch.device("cpu"))
        batches, table = list(plan.iter_batches(batch_tokens)), torch.full((plan.row_count,), -1)
        for batch in batches:
            table[batch.table_rows] = batch.ids[batch.rows, batch.columns]
        assert table.tolist() == sorted(table.tolist())
        outputs += table.tolist()
        batch_counts.add(len(batches))
    assert sorted(outputs) == np.concatenate(documents).tolist()
    assert len(batch_counts) == 1


@given(st.lists(st.sampled_from([0, 1, 7, 2**31 - 1]), min_size=1, max_size=200), st.integers(1, 8))
def test_first_occurrences_match_brute_force(ids, span):
    windows = [ids[max(0, end - span) : end] for end in range(1, len(ids) + 1)]
    expected = [position for position, window in enumerate(windows) if windows.index(window) == position]
    assert find_first_occurrences(np.array(ids), span).tolist() == expected


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_auto_stride_takes_exact_windows_for_fresh_weights(kind):
    model, texts = build_tiny_model(kind), [generate_markov_ids(512, seed) for seed in range(4)]
    auto, exact, shared = (measure(model, texts, context=64, stride=stride) for stride in ("auto", 1, 32))
    assert auto.corr_dim == pytest.approx(exact.corr_dim, rel=0.01)
    assert shared.corr_dim != pytest.approx(exact.corr_dim, rel=0.1)


@given(st.integers(1, 10), st.integers(1, 6))
def test_check_rounds_hold_every_stride_once_and_the_widest_first(power, averaged_count):
    rounds = plan_check_rounds(2**power, averaged_count)
    assert rounds[0] == [2**power]
    assert sorted(stride for strides in rounds for stride in strides) == [2**k for k in range(1, power + 1)]


@pytest.mark.parametrize(("widest_displacement", "expected"), [(0.48, [128, 128, 256, 256]), (0.33, [256] * 4)])
def test_safe_stride_is_stricter_for_small_mean(widest_displacement, expected):
    displacements = {2: 0.1, 128: min(0.4, widest_displacement), 256: widest_displacement}
    assert [select_safe_stride(displacements, 1.0, 512, 4096, count) for count in (1, 3, 4, 60)] == expected


@pytest.mark.parametrize(
    ("one_token", "other", "expected"),
    [
        (0.1, 0.45, 256),
        (0.1, 0.55, 2),
        (0.2, 0.45, 64),
        (0.2, 0.55, 2),
        (0.4, 0.65, 64),
        (0.5, 0.75, 32),
        (0.7, 0.75, 1),
    ],
)
def test_safe_stride_narrows_with_one_token_displacement(one_token, other, expected):
    displacements = {2: one_token} | {2**power: other for power in range(2, 9)}
    assert select_safe_stride(displacements, 1.0, 512, 4096, averaged_count=4) == expected


def test_safe_stride_is_strict_for_model_that_depends_on_its_oldest_tokens():
    # Measured on a young GPT-NeoX, whose dimension was over 7% low at strides from 32, and 2.5% low at 8.
    displacements = {2: 0.09, 8: 0.19, 16: 0.26, 32: 0.41, 64: 0.69, 128: 0.73, 256: 0.88}
    assert select_safe_stride(displacements, 1.0, 512, 2048, averaged_count=8) == 8


@given(st.lists(st.floats(0, 1), min_size=8, max_size=8))
def test_smaller_mean_never_gets_a_wider_stride(values):
    displacements = dict(zip(STRIDES[1:], sorted(values), strict=True))
    limits = ((2, False), (3, True), (4, True))
    strides = [select_safe_stride(displacements, 1.0, CONTEXT, LENGTH, *limit) for limit in limits]
    assert strides == sorted(strides)


def simulate_search(curves, set_sizes=None, get_scale=lambda stride: 1.0, **options):
    """Search on displacements `curves[document](stride)`. Returns strides (None if skipped), tokens and passes."""
    set_sizes = set_sizes or {"": len(curves)}
    sets = {name: [Document(np.zeros(LENGTH, dtype=int), "")] * size for name, size in set_sizes.items()}
    documents = list(interleave_sets(prepare_documents(sets, None, CONTEXT)))
    search = StrideSearch(
        documents,
        SearchSettings(context_length=CONTEXT, stride="auto", averaged_count=min(set_sizes.values()), **options),
    )
    checks, check_count, pass_count = search.plan_first_checks(0, are_passes_costly=True), 0, 0
    while True:
        pass_count += 1
        check_count += sum(map(len, checks.values()))
        search.record_displacements({i: {s: curves[i](s) for s in strides} for i, strides in checks.items()})
        search.scales |= {index: get_scale(stride) for index, stride in search.strides.items()}
        token_count = CONTEXT * (check_count + sum(count_windows(LENGTH, CONTEXT, s) for s in search.strides.values()))
        work = search.plan_round(token_count)
        checks = work.checks
        if not (checks or work.refinements):
            rejected = search.find_rejected()
            return [None if i in rejected else search.strides[i] for i in range(len(curves))], token_count, pass_count


def build_curve(widest_displacement, exponent=1.0):
    return lambda stride: widest_displacement * (stride / 256) ** exponent


CURVES = st.lists(st.builds(build_curve, st.floats(0.1, 6), st.floats(0.1, 1)), min_size=1, max_size=8)


def test_search_applies_limits_of_smallest_set():
    curves = [build_curve(0.48)] * 5
    assert simulate_search(curves)[0] == [256] * 5
    assert simulate_search(curves, {"many": 4, "one": 1})[0] == [128] * 5


def test_search_narrows_again_when_scale_shrinks():
    assert simulate_search([build_curve(0.48)], get_scale=lambda stride: 1.0 if stride == 256 else 0.3)[0] == [16]


@settings(max_examples=200)
@given(CURVES, st.data())
def test_search_result_is_independent_of_previous_strides(curves, data):
    previous = tuple(data.draw(st.sampled_from(STRIDES)) for _ in curves)
    options = {"get_scale": lambda stride: 0.6 + stride / 512}
    assert simulate_search(curves, previous_strides=previous, **options)[0] == simulate_search(curves, **options)[0]


@pytest.mark.parametrize(("displacement", "pass_counts"), [(0.45, (2, 1)), (2.5, (4, 2))])
def test_search_takes_fewer_passes_from_previous_strides(displacement, pass_counts):
    curves = [build_curve(displacement)] * 8
    strides, token_count, pass_count = simulate_search(curves)
    assert pass_count == pass_counts[0]
    assert simulate_search(curves, previous_strides=tuple(strides)) == (strides, token_count, pass_counts[1])


@settings(max_examples=200)
@given(CURVES, st.integers(0, 400_000), st.integers(0, 4), st.sampled_from(STRIDES))
def test_search_respects_budget_minimum_and_stride_rule(curves, budget, min_count, previous):
    options = {"token_limit": budget, "min_document_count": min_count, "previous_strides": (previous,) * len(curves)}
    strides, token_count, _ = simulate_search(curves, **options)
    measured = [(curve, stride) for curve, stride in zip(curves, strides, strict=True) if stride]
    assert len(measured) >= min(min_count, len(curves))
    if min_count == 0:
        assert (
            token_count <= max(budget, len(curves) * 8 * CONTEXT) + len(curves) * 2 * CONTEXT
        )  # one-token checks are exempt
    may_relax = len(measured) >= 3 or len(measured) == len(curves)
    for curve, stride in measured:
        displacements = {checked: curve(checked) for checked in STRIDES[1:]}
        assert stride <= select_safe_stride(displacements, 1.0, CONTEXT, LENGTH, len(measured), may_relax)


def test_search_completes_check_of_widest_stride_without_budget():
    assert simulate_search([build_curve(0.45)] * 5 + [build_curve(5)], token_limit=0)[0] == [256] * 5 + [None]


def test_search_with_ample_budget_skips_nothing():
    curves = [build_curve(displacement, 0.5) for displacement in (0.3, 0.7, 1.5, 3, 9)]
    assert simulate_search(curves, token_limit=10**7)[:2] == simulate_search(curves, token_limit=math.inf)[:2]


def test_search_shares_budget_between_sets():
    strides, _, _ = simulate_search([build_curve(9, 0)] * 8, {"a": 4, "b": 4}, token_limit=1_700_000)
    assert strides == [1, None, None, None, 1, None, None, None]
    assert Counter(simulate_search([build_curve(9, 0)] * 8, token_limit=0, min_document_count=3)[0]) == {1: 3, None: 5}
