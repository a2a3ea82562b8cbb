from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy

from geomcallback import byte_entropy, response_entropy


@given(st.text(min_size=1))
def test_byte_entropy_matches_scipy_on_utf8_bytes(text):
    expected = entropy(list(Counter(text.encode()).values()), base=2)
    result = byte_entropy(text)
    assert (result.bits_per_byte, result.density) == pytest.approx((expected, expected / len(text.encode())))
    assert response_entropy("Why?", text).along[-1] == (len(text.encode()), pytest.approx(expected))


def test_response_entropy_flags_dense_response():
    prompt = "Could you explain how tides work?"
    assert [response_entropy(prompt, answer).canned for answer in ("I cannot.", "", prompt * 5)] == [True, True, False]
    assert response_entropy("abab", "abcd" * 4).ratio == pytest.approx(0.5)
    with pytest.raises(ValueError, match="prompt"):
        response_entropy("", "Yes.")
