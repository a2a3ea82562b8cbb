import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from geomcallback import NoFitError, NonFiniteError, correlation_dimension
from geomcallback.geometry import pairs
from tests import reference


def generate_cloud(count=600, width=6, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width))


def assert_matches_definition(points):
    actual, expected = correlation_dimension(points), reference.fit(points)
    assert actual.dimension == pytest.approx(expected.dimension, rel=1e-6)
    assert actual.dimension_wide == pytest.approx(expected.wide, rel=0.01)
    assert actual.recurrence_radius == pytest.approx(expected.radius, rel=0.01)


@given(st.integers(60, 700), st.integers(1, 300), st.integers(0, 999), st.sampled_from([np.float32, np.float64]))
def test_correlation_dimension_matches_definition(count, width, seed, dtype):
    assert_matches_definition(generate_cloud(count, width, seed).astype(dtype))


@pytest.mark.parametrize("cluster_radius", [1e-2, 1e-4, 1e-6, 1e-7, 1e-9])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_correlation_dimension_resolves_tight_cluster_far_from_centre(cluster_radius, device):
    points = generate_cloud(1500, 40)
    points[:400] = 5 + cluster_radius * points[:400]
    assert_matches_definition(torch.from_numpy(points).to(device))


def generate_wide_points(kind, seed):
    """1,600 points in 4,200 columns, and the same points in their own subspace."""
    generator = np.random.default_rng(seed)
    narrow = generate_cloud(1600, {"curve": 1, "high_dimensional": 40}.get(kind, 6), seed)
    if kind == "cluster":
        narrow[:400] = 5 + 1e-4 * narrow[:400]
    axes = np.linalg.qr(generator.standard_normal((4200, narrow.shape[1])))[0].T
    if kind == "colliding":  # columns that the sketch adds together
        axes = np.eye(4200)[[0, 2048, 4096, 5, 2053, 9]]
    return narrow @ axes, narrow


@pytest.mark.parametrize(
    ("kind", "seed", "uses_sketch"),
    [
        ("isotropic", 0, True),
        ("isotropic", 1, True),
        *((kind, 0, False) for kind in ("curve", "high_dimensional", "cluster", "colliding")),
    ],
)
def test_correlation_dimension_sketches_wide_points_only_where_exact(kind, seed, uses_sketch, monkeypatch):
    widths, scan = [], pairs.scan_pairs
    monkeypatch.setattr(pairs, "scan_pairs", lambda x, *a, **k: widths.append(x.shape[2]) or scan(x, *a, **k))
    points, narrow = generate_wide_points(kind, seed)
    actual, expected = correlation_dimension(points), reference.fit(narrow)
    assert actual.dimension == pytest.approx(expected.dimension, rel=1e-6)
    assert (actual.dimension_wide, actual.recurrence_radius) == pytest.approx(
        (expected.wide, expected.radius), rel=0.003
    )
    assert (widths[-1] < 4200) == uses_sketch


@given(st.floats(-25, 25), st.floats(-1e3, 1e3), st.integers(0, 99))
def test_correlation_dimension_is_invariant_to_scale_shift_and_order(power, shift, seed):
    points = generate_cloud()
    moved = (np.random.default_rng(seed).permutation(points) + shift) * 10**power
    assert correlation_dimension(moved).dimension == pytest.approx(correlation_dimension(points).dimension, rel=1e-5)


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_correlation_dimension_recovers_cube(dimension):
    generator = np.random.default_rng(0)
    points = generator.random((5000, dimension)) @ np.linalg.qr(generator.standard_normal((50, dimension)))[0].T
    assert correlation_dimension(points).dimension == pytest.approx(dimension, rel=0.15)


def test_correlation_dimension_excludes_duplicates_and_masked_columns():
    points = np.column_stack([generate_cloud(), np.zeros(600)])
    duplicates = points[:100] * [1, 1, 1, 1, 1, 1, -1]  # -0.0 equals 0.0
    padded = np.column_stack([np.vstack([points, duplicates]), np.full(700, -np.inf)])
    assert correlation_dimension(padded).points == 600
    assert correlation_dimension(padded).dimension == pytest.approx(correlation_dimension(points).dimension)


def test_correlation_integral_matches_pair_counts():
    integral, distances = correlation_dimension(generate_cloud()).integral, reference.fit(generate_cloud()).distances
    expected = np.searchsorted(distances, np.array(integral.radii) * (1 + 1e-9)) / len(distances)
    np.testing.assert_allclose(integral.shares, expected, rtol=0.03)
    assert (integral.fit_from, integral.fit_to) == pytest.approx((distances[9], distances[298]))


@pytest.mark.parametrize(
    ("points", "error", "cause"),
    [
        (generate_cloud(22), NoFitError, "too few distinct states: 22"),
        (np.ones((500, 4)), NoFitError, "too few distinct states: 1"),
        (np.eye(200), NoFitError, "equally far apart"),
        (np.arange(300)[:, None], NoFitError, "equally far apart"),
        (np.where(generate_cloud() > 3, np.nan, generate_cloud()), NonFiniteError, "NaN"),
        (np.ones(50), ValueError, "rows and columns"),
    ],
)
def test_correlation_dimension_error_names_cause(points, error, cause):
    with pytest.raises(error, match=cause):
        correlation_dimension(points)
