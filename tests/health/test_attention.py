"""The observer against logits that the tests compute from queries and keys, in float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from geomcallback.models import attention
from geomcallback.models.attention import AttentionObserver


def observe(function):
    with torch.no_grad(), AttentionObserver() as observer:
        function()
    return observer.get_statistics(torch.device("cpu")).double()


def compute_expected(logits):
    logits = logits.detach().double()
    return torch.stack([logits.max(), torch.special.entr(logits.softmax(-1)).sum(-1).mean()])[None]


def assert_matches(actual, logits):
    torch.testing.assert_close(actual, compute_expected(logits), rtol=1e-4, atol=1e-4)


def build_window_mask(length, window):
    return torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window)


@given(
    length=st.integers(1, 40),
    group_size=st.sampled_from([1, 3]),
    scale=st.sampled_from([None, 0.01, 7.0]),
    mask_kind=st.sampled_from(["none", "causal", "boolean", "additive", "keys"]),
    chunk_elements=st.sampled_from([1, 2000, 2**19]),
)
def test_observer_matches_sdpa(length, group_size, scale, mask_kind, chunk_elements):
    torch.manual_seed(length)
    query, key = torch.randn(2, 2 * group_size, length, 8), torch.randn(2, 2, length, 8)
    logits = query @ key.repeat_interleave(group_size, 1).mT * (8**-0.5 if scale is None else scale)
    allowed = build_window_mask(length, length if mask_kind == "causal" else 5)
    mask = {
        "boolean": allowed,
        "additive": torch.randn(2, 1, length, length).masked_fill(~allowed, torch.finfo().min),
        "keys": (torch.arange(length) % 2 == 0)[None, None, None],
    }.get(mask_kind)
    if mask_kind == "additive":
        logits = logits + mask
    elif mask_kind != "none":
        logits = logits.masked_fill(~(allowed if mask is None else mask), -math.inf)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_CPU_CHUNK_ELEMENTS", chunk_elements)
        actual = observe(
            lambda: functional.scaled_dot_product_attention(
                query, key, key, mask, is_causal=mask_kind == "causal", scale=scale, enable_gqa=group_size > 1
            )
        )
    assert_matches(actual, logits)


def test_observer_matches_flex_attention(monkeypatch):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    monkeypatch.setattr(attention, "_CPU_CHUNK_ELEMENTS", 2000)
    torch.manual_seed(0)
    query, key, bias = 4 * torch.randn(2, 4, 30, 16), torch.randn(2, 2, 30, 16), torch.randn(4, 30, 30)
    with torch.compiler.set_stance("force_eager"):
        mask = create_block_mask(lambda b, h, q, k: (k <= q) & (q - k < 6), None, None, 30, 30, device="cpu")

        def modify_score(score, batch, head, row, column):
            return 5 * torch.tanh(score / 5) + bias[head][row][column]

        actual = observe(lambda: flex_attention(query, key, key, modify_score, mask, enable_gqa=True))
    logits = 5 * torch.tanh(query @ key.repeat_interleave(2, 1).mT / 4 / 5) + bias
    assert_matches(actual, logits.masked_fill(~build_window_mask(30, 6), -math.inf))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("mask_kind", ["boolean", "additive", "per_head"])
@pytest.mark.parametrize("key_width", [16, 12])
def test_observer_matches_multihead_attention(need_weights, mask_kind, key_width):
    torch.manual_seed(0)
    layer = nn.MultiheadAttention(16, 4, kdim=key_width, vdim=key_width, batch_first=True).eval()
    nn.init.normal_(layer.in_proj_bias)
    queries, allowed = torch.randn(3, 10, 16), build_window_mask(10, 4)
    keys = queries if key_width == 16 else torch.randn(3, 10, key_width)
    mask = {"boolean": ~allowed, "additive": allowed.float().log(), "per_head": ~allowed.expand(12, 10, 10)}[mask_kind]
    weights = layer.in_proj_weight.chunk(3) if key_width == 16 else (layer.q_proj_weight, layer.k_proj_weight)
    query, key = (
        functional.linear(inputs, weight, bias).view(3, 10, 4, 4).transpose(1, 2)
        for inputs, weight, bias in zip((queries, keys), weights, layer.in_proj_bias.chunk(3), strict=False)
    )
    actual = observe(lambda: layer(queries, keys, keys, attn_mask=mask, need_weights=need_weights))
    assert_matches(actual, (query @ key.mT / 2).masked_fill(~allowed, -math.inf))


def test_observer_reads_eager_logits_before_their_maximum_is_subtracted():
    torch.manual_seed(0)
    query, key = torch.randn(2, 2, 3, 9, 4)

    def attend():
        logits = torch.einsum("bhqd,bhkd->bhqk", query, key) + 40
        functional.linear(key, torch.ones(4, 4))  # a value projection between the product and the softmax
        logits -= logits.amax(-1, keepdim=True)
        return logits.softmax(-1)

    assert_matches(observe(attend), query @ key.mT + 40)


@pytest.mark.parametrize("product", [functional.linear, torch.matmul, lambda x, w: torch.einsum("btd,ed->bte", x, w)])
def test_observer_ignores_router_with_the_shape_of_attention(product):
    hidden, router = torch.randn(2, 8, 8), nn.Parameter(100 * torch.randn(8, 8))
    actual = observe(lambda: product((hidden @ hidden.mT).softmax(-1) @ hidden, router).softmax(-1))
    assert_matches(actual, hidden @ hidden.mT)
