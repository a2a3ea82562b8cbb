import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from geomcallback import effective_rank
from geomcallback.geometry import rank
from geomcallback.geometry.rank import compute_effective_ranks


def generate_matrix(row_count, column_count, decay=1.0):
    matrix = torch.randn(row_count, column_count, generator=torch.Generator().manual_seed(0))
    return matrix * torch.arange(1, column_count + 1) ** -decay + 7


def compute_expected_rank(matrix):
    singular_values = torch.linalg.svdvals(matrix.double() - matrix.double().mean(0))
    return torch.special.entr(singular_values / singular_values.sum()).sum().exp().item()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_effective_ranks_match_entropy_of_singular_values(device):
    matrices = [generate_matrix(*shape) for shape in ((300, 20), (20, 300), (500, 200))]
    actual = compute_effective_ranks([matrix.to(device) for matrix in matrices])
    assert actual.tolist() == pytest.approx(list(map(compute_expected_rank, matrices)), rel=2e-3)


@given(st.integers(2, 300), st.integers(1, 200), st.floats(0, 2))
def test_rank_by_squaring_matches_singular_values(row_count, column_count, decay):
    matrix = generate_matrix(row_count, column_count, decay)
    actual = rank._compute_ranks_by_squaring(rank._compute_gram(matrix.double(), center=True)[None])
    assert actual.item() == pytest.approx(compute_expected_rank(matrix), rel=2e-3)


def test_effective_rank_is_nan_without_a_spectrum():
    assert math.isnan(effective_rank(torch.ones(9, 4))) and math.isnan(effective_rank(torch.full((9, 4), math.nan)))
    with pytest.raises(ValueError, match=r"\[rows, columns\], but has \[9\]"):
        effective_rank(torch.ones(9))
