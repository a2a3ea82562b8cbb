"""Shannon entropy of a text's UTF-8 bytes."""

from dataclasses import dataclass

import numpy as np

_CANNED_DENSITY_RATIO = 1.0  # a response denser than its prompt; docs/entropy.md compares this with length alone
_MAX_PREFIX_COUNT = 32


@dataclass(frozen=True)
class ByteEntropy:
    """The entropy of `bytes` bytes. `density` is `bits_per_byte / bytes`, so it mostly measures shortness."""

    bits_per_byte: float
    density: float
    bytes: int


@dataclass(frozen=True)
class ResponseEntropy:
    """A response compared with its prompt.

    Attributes:
        prompt: The prompt's entropy.
        response: The response's entropy.
        ratio: The response's density over the prompt's.
        along: The byte count and the bits per byte of at most 32 growing prefixes of the response.
        canned: Whether `ratio` is above 1, or the response has fewer than two bytes.
    """

    prompt: ByteEntropy
    response: ByteEntropy
    ratio: float
    along: tuple[tuple[int, float], ...]
    canned: bool


def byte_entropy(text: str) -> ByteEntropy:
    """Compute the entropy of a text's UTF-8 bytes.

    Args:
        text: Any string.

    Returns:
        The entropy and the density, which are zero for an empty text.

    Raises:
        TypeError: If `text` is not a string.
    """
    data = _encode_utf8(text)
    bits_per_byte = _compute_entropy_bits(np.bincount(data))
    return ByteEntropy(bits_per_byte, bits_per_byte / max(1, len(data)), len(data))


def response_entropy(prompt: str, response: str) -> ResponseEntropy:
    """Compare a response's byte entropy with its prompt's, and flag the response if it is likely to be canned.

    Args:
        prompt: The text that the model was given.
        response: The text that it generated.

    Returns:
        Both entropies, the ratio of their densities, and the flag.

    Raises:
        TypeError: If either text is not a string.
        ValueError: If `prompt` has fewer than two different bytes.
    """
    prompt_result, response_result = byte_entropy(prompt), byte_entropy(response)
    if prompt_result.density == 0:
        raise ValueError(f"prompt must hold at least two different bytes, but holds {min(1, prompt_result.bytes)}")
    ratio = response_result.density / prompt_result.density
    chunks = np.array_split(_encode_utf8(response), max(1, min(_MAX_PREFIX_COUNT, response_result.bytes)))
    prefix_histograms = np.cumsum([np.bincount(chunk, minlength=256) for chunk in chunks], axis=0)
    prefixes = tuple((int(histogram.sum()), _compute_entropy_bits(histogram)) for histogram in prefix_histograms)
    is_canned = ratio > _CANNED_DENSITY_RATIO or response_result.bytes < 2  # such a response has a density of zero
    return ResponseEntropy(prompt_result, response_result, ratio, prefixes, is_canned)


def _encode_utf8(text: str) -> np.ndarray:
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not {type(text).__name__}")
    return np.frombuffer(text.encode("utf-8", "replace"), dtype=np.uint8)


def _compute_entropy_bits(histogram: np.ndarray) -> float:
    probabilities = histogram[histogram > 0] / max(1, histogram.sum())
    return float((probabilities * np.log2(1 / probabilities)).sum())
