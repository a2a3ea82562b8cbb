import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from geomcallback import NoFitError, NonFiniteError
from geomcallback.geometry import dimension, pairs
from geomcallback.geometry.dimension import fit_documents, fit_rows
from geomcallback.geometry.document_batch import sample_point_indices
from geomkernels import head_logsumexp
from tests import reference
from tests.kernels.backends import PAIR_SCAN_BACKENDS, force_backend


def generate_states(length, width=33, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(length, 6, generator=generator) @ torch.randn(6, width, generator=generator) + 3 * seed


def get_all_rows(states):
    return [np.arange(len(matrix)) for matrix in states]


def assert_matches_definition(fit, states, rows):
    expected = reference.fit(states[rows])
    assert fit.points == len(rows) and fit.dimension == pytest.approx(expected.dimension, rel=1e-6)
    assert (fit.dimension_wide, fit.recurrence_radius) == pytest.approx((expected.wide, expected.radius), rel=0.01)
    first, second = states.cpu().double()[fit.closest_pairs.T]
    np.testing.assert_allclose((first - second).norm(dim=1), expected.distances[: (len(rows) - 1) // 2], rtol=1e-9)


@pytest.fixture
def scanned_batches(monkeypatch):
    """The document count and dtype of each pair scan."""
    batches, scan_pairs = [], pairs.scan_pairs

    def record_scan(points, *args, **kwargs):
        batches.append((len(points), points.dtype))
        return scan_pairs(points, *args, **kwargs)

    monkeypatch.setattr(pairs, "scan_pairs", record_scan)
    return batches


@pytest.mark.parametrize(("backend", "device"), PAIR_SCAN_BACKENDS)
def test_fit_documents_fits_ragged_views_in_one_scan(backend, device, scanned_batches, monkeypatch):
    force_backend(monkeypatch, backend)
    lengths = [150, 400, 70, 257]
    table = torch.cat([generate_states(length, 40, seed) * 100**seed for seed, length in enumerate(lengths)])
    states = table.to(device)[:, :33].split(lengths)
    rows = [np.flatnonzero(np.arange(length) % 11) for length in lengths]
    for case in zip(fit_documents(states, rows), states, rows, strict=True):
        assert_matches_definition(*case)
    assert scanned_batches == [(4, torch.float32)]


@pytest.mark.parametrize(("backend", "device"), PAIR_SCAN_BACKENDS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy, in Triton's interpreter
def test_fit_documents_isolates_each_failure(backend, device, monkeypatch):
    force_backend(monkeypatch, backend)
    states = [generate_states(120, seed=seed).to(device) for seed in range(8)]
    rows = get_all_rows(states)
    states[1][5, 2], states[3][0, 0], rows[3], rows[4] = torch.nan, torch.inf, rows[3][1:], rows[4][:22]
    states[5].fill_(7)
    states[6][:40] = 50 + 1e-3 * states[6][:40]
    fits = fit_documents(states, rows)
    assert [type(fits[index]) for index in (1, 3, 4, 5)] == [NonFiniteError, NonFiniteError, NoFitError, NoFitError]
    assert "too few" in str(fits[4]) and "coincide" in str(fits[5])
    for index in (0, 2, 6, 7):
        assert_matches_definition(fits[index], states[index], rows[index])


def test_fit_documents_rescans_in_float64_only_the_document_that_rounding_blurs(scanned_batches):
    states = [generate_states(600, seed=seed) for seed in range(3)]
    states[1][:30] = 20 + 1e-4 * states[1][:30]  # too few pairs to move the threshold, but all that the fit needs
    fits = fit_documents(states, get_all_rows(states))
    assert scanned_batches == [(3, torch.float32), (1, torch.float64)]
    assert_matches_definition(fits[1], states[1], np.arange(600))


@pytest.mark.parametrize("backend", ["torch", "torch-sort"])
@pytest.mark.parametrize("sample_scale", [0.2, 5])
def test_fit_documents_corrects_threshold_from_unrepresentative_sample(
    backend, sample_scale, scanned_batches, monkeypatch
):
    force_backend(monkeypatch, backend)
    states = generate_states(1500)
    states[sample_point_indices(1500)] *= sample_scale
    assert_matches_definition(fit_rows(states, np.arange(1500)), states, np.arange(1500))
    assert len(scanned_batches) > 2


def test_fit_documents_recomputes_all_pairs_tied_at_cutoff(scanned_batches):
    states = torch.cartesian_prod(torch.arange(30.0), torch.arange(30.0))
    states = torch.cat([states, states[:250] + 0.2 * torch.rand(250, 2, generator=torch.Generator().manual_seed(0))])
    assert_matches_definition(fit_rows(states, np.arange(1150)), states, np.arange(1150))
    assert len(scanned_batches) == 2


@given(st.lists(st.tuples(st.integers(23, 400), st.sampled_from([8, 20])), min_size=1, max_size=5), st.booleans())
def test_fit_documents_equals_fit_rows_however_documents_are_batched(shapes, has_small_batches):
    states = [generate_states(*shape, seed) for seed, shape in enumerate(shapes)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(dimension, "_CPU_BATCH_ELEMENTS", 2**18 if has_small_batches else 2**23)
        fits = fit_documents(states, get_all_rows(states))
    for fit, matrix, rows in zip(fits, states, get_all_rows(states), strict=True):
        alone = fit_rows(matrix, rows)
        assert (fit.dimension, fit.r_squared) == pytest.approx((alone.dimension, alone.r_squared), rel=1e-9)
        assert fit.dimension_wide == pytest.approx(alone.dimension_wide, rel=2e-3)
        assert np.array_equal(fit.closest_pairs, alone.closest_pairs)


@pytest.mark.parametrize(
    ("rows", "message"),
    [([], "one entry for each of the 1 documents, but has 0"), ([np.arange(31)], "from 0 to 29, but span 0 to 30")],
)
def test_fit_documents_rejects_mismatched_rows(rows, message):
    with pytest.raises(ValueError, match=message):
        fit_documents([generate_states(30)], rows)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_standard_protocol_synchronizes_once_even_with_deterministic_algorithms(backend, monkeypatch):
    force_backend(monkeypatch, backend)
    states = [generate_states(2048 - seed, 769, seed).cuda() for seed in range(8)]
    rows = get_all_rows(states)
    fit_documents(states, rows)
    try:
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            head_logsumexp(states[0], states[1], states[1][:, 0], states[2][0])
            fits = fit_documents(states, rows)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.use_deterministic_algorithms(False)
    messages = [f"{warning.filename}:{warning.lineno} {warning.message}" for warning in caught]
    assert sum("called a synchronizing" in message for message in messages) == 1, messages
    assert not any("does not have a deterministic" in message for message in messages), messages
    assert_matches_definition(fits[7], states[7], rows[7])
