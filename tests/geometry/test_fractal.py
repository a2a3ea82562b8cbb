import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import cholesky, toeplitz

from geomcallback import fractal_exponents


def generate_noise(hurst, document_count=32, length=2048):
    """Fractional noise by Cholesky factorization, independent of the generator that calibrates the estimator."""
    lag = np.arange(length)
    covariance = 0.5 * ((lag + 1) ** (2 * hurst) - 2 * lag ** (2 * hurst) + np.abs(lag - 1) ** (2 * hurst))
    return np.random.default_rng(7).standard_normal((document_count, length)) @ cholesky(toeplitz(covariance))


@pytest.mark.parametrize("hurst", [0.5, 0.6, 0.7, 0.8, 0.9])
def test_fractal_exponents_recover_hurst_of_fractional_noise(hurst):
    result = fractal_exponents(generate_noise(hurst))
    assert result.hurst == pytest.approx(hurst, abs=0.03)
    assert result.shuffled.hurst == pytest.approx(0.5, abs=0.03)
    assert 0.002 < result.stderr.hurst < 0.03


def test_fractal_exponents_show_published_bias_on_white_noise():
    result = fractal_exponents(generate_noise(0.5, 256, 1024))
    assert (result.hurst_published, result.self_similarity, result.joseph) == pytest.approx(
        (0.55, 0.43, 0.43), abs=0.04
    )


def test_fractal_exponents_stderr_matches_standard_deviation():
    results = [fractal_exponents(series) for series in generate_noise(0.7, 40)]
    assert np.mean([r.stderr.hurst for r in results]) == pytest.approx(np.std([r.hurst for r in results]), rel=0.4)


@given(st.floats(1e-3, 1e3), st.floats(-100, 100), st.integers(128, 900))
def test_fractal_exponents_are_invariant_to_scale_and_shift(scale, shift, length):
    series = np.random.default_rng(length).standard_normal(length)
    assert fractal_exponents(series * scale + shift).hurst == pytest.approx(fractal_exponents([series]).hurst, abs=1e-6)


@pytest.mark.parametrize(("series", "cause"), [([], "at least"), ([1.0] * 200, "constant"), ([np.nan] * 200, "finite")])
def test_fractal_exponents_reject_invalid_series(series, cause):
    with pytest.raises(ValueError, match=cause):
        fractal_exponents(series)
