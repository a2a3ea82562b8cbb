import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from geomkernels import force_float32_matmul, linear, matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "strided": lambda x: torch.stack([x, -x], dim=-1)[..., 0],
    "offset": lambda x: torch.cat([-x, x])[len(x) :],
}
layouts = st.sampled_from(list(LAYOUTS.values()))


@pytest.fixture(autouse=True, scope="module")
def force_onednn():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "_has_avx512", lambda: True)
        yield


@given(
    st.sampled_from([(512,), (401,), (3, 141), (300,), (7,), (0,), ()]),
    st.integers(120, 200),
    layouts,
    layouts,
    st.none() | layouts,
)
def test_linear_is_float32_in_every_layout(batch_shape, width, input_layout, weight_layout, bias_layout):
    torch.manual_seed(width)
    input, weight = input_layout(torch.randn(*batch_shape, width)), weight_layout(torch.randn(192, width))
    bias = bias_layout and bias_layout(torch.randn(192).index_fill(0, torch.tensor(3), -math.inf))
    expected = functional.linear(input.double(), weight.double(), bias_layout and bias.double())
    torch.testing.assert_close(linear(input, weight, bias), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("layout", "uses_onednn"), [("contiguous", True), ("transposed", True), ("strided", False)])
def test_linear_uses_onednn_only_for_fast_weight_layouts(layout, uses_onednn):
    with torch.profiler.profile() as profile:
        linear(torch.ones(256, 256), LAYOUTS[layout](torch.ones(256, 256)))
    assert any(event.key.startswith("mkldnn") for event in profile.key_averages()) == uses_onednn


def test_linear_gives_onednn_few_shapes():
    """oneDNN caches code for each shape, and the experts of a mixture get a new row count at every call."""
    input, weight = torch.ones(2048, 256), torch.ones(1024, 256)
    with torch.profiler.profile(record_shapes=True) as profile:
        for size in range(1, 2048, 13):
            linear(input[:size], weight), linear(weight, input[:size])
    assert 8 <= len({str(event.input_shapes) for event in profile.events() if event.name.startswith("mkldnn")}) <= 16


def test_linear_ignores_lower_global_precision_inside_force_float32_matmul():
    values, flags = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)), torch.backends.mkldnn.matmul
    previous, flags.fp32_precision = flags.fp32_precision, "bf16"
    try:
        with force_float32_matmul(values.device):
            assert torch.equal(linear(values, torch.eye(256)), values)
    finally:
        flags.fp32_precision = previous
