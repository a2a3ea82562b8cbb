import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from geomkernels import scan_pairs
from tests.kernels.backends import PAIR_SCAN_BACKENDS, force_backend

all_backends = pytest.mark.parametrize(("backend", "device"), PAIR_SCAN_BACKENDS)


def assert_scan_matches_float64(point_counts, width, backend, device, seed=0):
    torch.manual_seed(seed)
    points = torch.randn(len(point_counts), max(point_counts), width)
    points /= points.abs().max() * torch.arange(1, len(points) + 1)[:, None, None]
    documents = [document[:count].double() for document, count in zip(points, point_counts, strict=True)]
    expected = [np.sort(torch.pdist(document).square().numpy()) for document in documents]
    bounds = torch.tensor([[np.quantile(squared, 0.02), squared[-1]] for squared in expected]).to(device)
    scan = scan_pairs(points.to(device), point_counts, *bounds.T, capacity=max(map(len, expected)) // 10 + 10)
    for index, (document, squared) in enumerate(zip(documents, expected, strict=True)):
        edges, counts, pairs, listed = (values[index].cpu() for values in vars(scan).values())
        tolerance = (4e-3 if "triton" in backend else 1e-5) * float(document.square().sum(1).max()) / width**0.5
        assert (np.searchsorted(squared, edges.numpy() - tolerance) <= counts.numpy()).all()
        assert (counts.numpy() <= np.searchsorted(squared, edges.numpy() + tolerance)).all()
        assert edges[0] == bounds[index, 0].float().cpu() and edges[-1] >= squared[-1] * (1 - 1e-4)
        assert torch.equal(listed, listed.sort().values) and listed.isfinite().sum() == counts[0]
        pairs, listed = pairs[: counts[0]], listed[: counts[0]]
        assert len(set(map(tuple, pairs.tolist()))) == len(pairs) and (pairs[:, 0] < pairs[:, 1]).all()
        exact = (document[pairs[:, 0]] - document[pairs[:, 1]]).square().sum(1)
        assert (listed < edges[0]).all() and ((exact - listed).abs() <= tolerance).all()


@all_backends
@pytest.mark.parametrize(("point_counts", "width"), [([128], 64), ([301, 37, 129], 97), ([37], 3), ([130, 130], 200)])
def test_scan_pairs_matches_float64(backend, device, point_counts, width, monkeypatch):
    force_backend(monkeypatch, backend)
    assert_scan_matches_float64(point_counts, width, backend, device)


@pytest.mark.parametrize(("backend", "device"), [case for case in PAIR_SCAN_BACKENDS if "sm80" not in str(case)])
def test_scan_pairs_covers_several_groups_of_blocks(backend, device, monkeypatch):
    force_backend(monkeypatch, backend)
    assert_scan_matches_float64([2100], 8, backend, device)


@given(
    st.lists(st.integers(5, 600), min_size=1, max_size=3),
    st.integers(2, 40),
    st.integers(0, 99),
    st.sampled_from(["torch", "torch-sort"]),
)
def test_scan_pairs_in_pytorch_matches_float64_for_any_shape(point_counts, width, seed, backend):
    with pytest.MonkeyPatch.context() as monkeypatch:
        force_backend(monkeypatch, backend)
        assert_scan_matches_float64(point_counts, width, backend, "cpu", seed)


@all_backends
def test_scan_pairs_counts_every_pair_when_list_overflows(backend, device, monkeypatch):
    force_backend(monkeypatch, backend)
    thresholds = torch.full((2,), 1e6, device=device)
    scan = scan_pairs(torch.rand(2, 150, 8, device=device), [150, 20], thresholds, 2 * thresholds, capacity=100)
    assert scan.cumulative_counts[:, 0].tolist() == [150 * 149 // 2, 20 * 19 // 2]
    assert scan.squared_distances.isfinite().sum(1).tolist() == [100, 100] and scan.pairs[1].max() < 20


@pytest.mark.parametrize(
    ("point_counts", "capacity", "message"),
    [
        ([5], 1, r"points must have .*documents=1.*, but has \[2, 5, 3\]"),
        ([5, 6], 1, r"point_counts must be from 0 to 5, but are \[5, 6\]"),
        ([5, 5], 0, "capacity must be at least 1, but is 0"),
    ],
)
def test_scan_pairs_error_names_expected_and_actual_value(point_counts, capacity, message):
    with pytest.raises(ValueError, match=message):
        scan_pairs(torch.zeros(2, 5, 3), point_counts, torch.ones(2), torch.ones(2), capacity)
