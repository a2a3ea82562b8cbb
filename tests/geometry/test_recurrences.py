import numpy as np
import pytest
import torch

from geomcallback.geometry.recurrences import build_state_map


@pytest.mark.parametrize(("length", "width"), [(2048, 40), (60, 200), (300, 5)])
def test_state_map_has_principal_coordinates(length, width):
    states = torch.randn(length, width, generator=torch.Generator().manual_seed(0)) / torch.arange(1, width + 1)
    state_map = build_state_map(states, np.arange(length) % 7, lambda ids: f"<{ids[0]}>")
    sample = states[state_map.positions].double()
    left, singular_values, _ = torch.linalg.svd(sample - sample.mean(0), full_matrices=False)
    np.testing.assert_allclose(abs(state_map.coordinates), (left * singular_values)[:, :16].abs(), atol=2e-3)
    assert len(sample) <= 1000 and state_map.labels == tuple(f"<{index % 7}>" for index in state_map.positions)
