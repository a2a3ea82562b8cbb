"""How far windows may be shared.

A state taken some tokens before its window's end differs from the definition's. That displacement is measured on a
few check windows, and compared with the distance scale r(10), the distance between the closest states.
"""

import math
from collections.abc import Mapping, Sequence

from geomcallback.geometry.dimension import DimensionFit
from geomcallback.probe.windows import Window

# Limits on the median displacement, as fractions of the distance scale. docs/method.md gives the resulting errors.
_BASE_LIMIT = 0.35  # the widest stride is always accepted within this
# Tokens that leave the far end of a window separate neighbouring states, which a shared window does not. That lowers
# the dimension almost as much at narrower strides as at the widest, and the displacement does not bound that bias.
# So the widest gets a higher limit, and the others may add little to a one-token shift's displacement, in quadrature.
_WIDEST_LIMIT, _SMALL_ONE_TOKEN_DISPLACEMENT = 0.5, 0.17
_MAX_GROWTH, _MAX_GROWTH_OF_SMALL_MEAN = 0.22, 0.12
# Learned positions displace states at any shift, with little bias. The limit is then relative to a one-token shift.
_POSITIONAL_ALLOWANCE, _MAX_POSITIONAL_LIMIT = 0.3, 0.8
_POSITIONAL_STRIDE_DIVISORS = ((0.45, 8), (0.6, 16))  # (one-token displacement, context / widest such stride)
_LONG_CONTEXT_LENGTH = 128  # shorter windows are cheap to run exactly, and have larger errors when shared
_LONG_DOCUMENT_LENGTH = 2048  # a shorter one has so few close pairs that any displacement changes its fit
MIN_AVERAGED_COUNT = 4  # displacement scatters each document's value, so a mean of fewer gets half the stride
_CHECKED_POSITION_COUNT = 64


def get_distance_scale(fit: DimensionFit | None) -> float:
    """Return r(10), raised where a few near-duplicate phrases put it far under the rest of the fitted range."""
    if fit is None:
        return math.nan
    first, last = fit.integral.fit_from, fit.integral.fit_to
    return first * min(1.5, max(1, math.sqrt(last / first) / 1.5))


def get_widest_stride(context_length: int, document_length: int) -> int:
    """Return the stride at which `stride="auto"` starts.

    It is a power of two, so that every narrower stride reuses its windows, and at most half of `context_length`.
    """
    is_long, is_very_long = context_length >= _LONG_CONTEXT_LENGTH, context_length >= 2 * _LONG_CONTEXT_LENGTH
    limit = context_length // (2 if is_very_long else 4 if is_long else 8)
    if limit < 2 or document_length < context_length + limit:
        return 1
    return 1 << limit.bit_length() - 1


def build_check_windows(shared: Sequence[Window], stride: int, checked_stride: int) -> list[Window]:
    """Return windows that end `checked_stride / 2` tokens before some of the `shared` windows at `stride`."""
    shift, output_count = checked_stride // 2, min(_CHECKED_POSITION_COUNT, stride // 2)
    full = [window for window in shared[1:] if window.output_count == stride]
    count = min(len(full), _CHECKED_POSITION_COUNT // output_count)
    chosen = [full[(2 * index + 1) * len(full) // (2 * count)] for index in range(count)]
    return [Window(window.document_index, window.start - shift, window.end - shift, output_count) for window in chosen]


def count_check_windows(stride: int) -> int:
    """Return an upper bound on the number of windows that `build_check_windows` makes at `stride`."""
    return _CHECKED_POSITION_COUNT // min(_CHECKED_POSITION_COUNT, stride // 2)


def plan_check_rounds(widest: int, averaged_count: int) -> list[list[int]]:
    """Return the strides to check, in rounds. Each check costs windows, so the likeliest to decide come first."""
    narrower = [2**power for power in range(1, widest.bit_length() - 1)]
    is_small_mean = averaged_count < MIN_AVERAGED_COUNT
    decisive = [stride for stride in narrower if stride == 2 or (2 * stride == widest and is_small_mean)]
    rounds = [[widest], decisive, [stride for stride in narrower if stride not in decisive]]
    return [strides for strides in rounds if strides]


def select_safe_stride(
    displacements: Mapping[int, float],
    scale: float,
    context_length: int,
    document_length: int,
    averaged_count: int,
    may_relax: bool = True,
) -> int:
    """Return the widest safe stride of a document in a mean of `averaged_count`.

    `displacements` is by stride, so that of stride 2 is a one-token shift's. NaN is never safe.
    """
    one_token = displacements.get(2, math.inf) / scale
    is_long = context_length >= _LONG_CONTEXT_LENGTH * (1 if document_length >= _LONG_DOCUMENT_LENGTH else 2)
    is_small_mean, widest = averaged_count < MIN_AVERAGED_COUNT, get_widest_stride(context_length, document_length)
    relaxed_length = context_length // (2 if is_small_mean else 1) if may_relax and is_long else 0
    growth = _MAX_GROWTH_OF_SMALL_MEAN if is_small_mean else _MAX_GROWTH
    narrow_limit = min(_BASE_LIMIT, math.hypot(one_token, growth)) if is_long else _BASE_LIMIT
    divisor = next((divisor for limit, divisor in _POSITIONAL_STRIDE_DIVISORS if one_token <= limit), math.inf)
    positional_limit = min(one_token + _POSITIONAL_ALLOWANCE, _MAX_POSITIONAL_LIMIT)

    def is_within(stride: int, limit: float) -> bool:
        return displacements.get(stride, math.inf) <= limit * scale

    if is_long and is_within(widest, _BASE_LIMIT):
        return widest
    safe = 1
    for stride in sorted(displacements):
        is_positional = one_token > _SMALL_ONE_TOKEN_DISPLACEMENT and stride <= relaxed_length / divisor
        if not is_within(stride, positional_limit if is_positional else narrow_limit):
            break
        safe = stride
    if relaxed_length and one_token <= _SMALL_ONE_TOKEN_DISPLACEMENT and is_within(widest, _WIDEST_LIMIT):
        return max(safe, widest if widest <= relaxed_length // 2 else widest // 2)
    return safe
