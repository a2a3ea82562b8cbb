"""Small pictures for TensorBoard. Pillow draws one in milliseconds, with no global state to disturb."""

import math
from functools import cache
from typing import Protocol

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from geomcallback.geometry.records import CorrelationIntegral

_WIDTH, _HEIGHT = 350, 300  # as TensorBoard shows it; any larger is scaled down and blurs
_LEFT, _TOP, _RIGHT, _BOTTOM = 44, 30, 340, 256
_TEXT_COLOR, _GRID, _CURVE, _BAND = "#333333", "#e2e2e2", "#1565c0", "#ffe0b2"
_RECURRENCE_CELLS = 175


class DocumentPairs(Protocol):
    """The part of a `DocumentResult` that a recurrence plot shows."""

    @property
    def tokens(self) -> int: ...

    @property
    def closest_pairs(self) -> np.ndarray: ...


@cache
def _load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(12)


def draw_integral_plot(integral: CorrelationIntegral, title: str) -> Image.Image:
    """The correlation integral on logarithmic axes, with the fitted range shaded."""
    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    draw, font = ImageDraw.Draw(image), _load_font()
    low, high = math.log10(integral.radii[0]), math.log10(integral.radii[-1])
    floor = math.floor(math.log10(integral.shares[0]))

    def to_x(radius: float) -> float:
        return _LEFT + (math.log10(radius) - low) / (high - low) * (_RIGHT - _LEFT)

    def to_y(fraction: float) -> float:
        return _TOP + math.log10(fraction) / floor * (_BOTTOM - _TOP)

    draw.rectangle((to_x(integral.fit_from), _TOP, to_x(integral.fit_to), _BOTTOM), fill=_BAND)
    for power in range(floor, 1):
        draw.line((_LEFT, to_y(10.0**power), _RIGHT, to_y(10.0**power)), fill=_GRID)
        draw.text((_LEFT - 5, to_y(10.0**power)), f"1e{power}" if power else "1", _TEXT_COLOR, font, anchor="rm")
    for radius in np.logspace(low, high, 9)[1::2]:
        draw.line((to_x(radius), _TOP, to_x(radius), _BOTTOM), fill=_GRID)
        draw.text((to_x(radius), _BOTTOM + 4), f"{radius:.3g}", _TEXT_COLOR, font, anchor="ma")
    points = [(to_x(r), to_y(s)) for r, s in zip(integral.radii, integral.shares, strict=True)]
    draw.line(points, fill=_CURVE, width=3, joint="curve")
    draw.rectangle((_LEFT, _TOP, _RIGHT, _BOTTOM), outline=_TEXT_COLOR)
    draw.text((_WIDTH / 2, 10), title, _TEXT_COLOR, font, anchor="ma")
    caption = "fraction of pairs within a radius; the fitted range is shaded"
    draw.text((_WIDTH / 2, _HEIGHT - 22), caption, _TEXT_COLOR, font, anchor="ma")
    return image


def recurrence_plot(document: DocumentPairs) -> Image.Image:
    """Draw a dot at (i, j) for each pair of positions in the fitted range.

    Args:
        document: One of a measurement's `documents`.

    Returns:
        A square grey-scale image.
    """
    size = min(_RECURRENCE_CELLS, document.tokens)
    rows, columns = (document.closest_pairs * size // document.tokens).T
    pixels = np.full((size, size), 255, dtype=np.uint8)
    np.fill_diagonal(pixels, 200)
    pixels[rows, columns] = pixels[columns, rows] = 0
    return Image.fromarray(pixels).resize((2 * _RECURRENCE_CELLS,) * 2, Image.Resampling.NEAREST)
