"""What measurements cost. The unit is a forward token: one token's pass through the whole model."""

from collections.abc import Sequence
from dataclasses import dataclass

_CHECK_TOKEN_COUNT = 2048  # the copying test and the checks of the head


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """Operation counts of one model on one protocol.

    Attributes:
        backbone_flops: The floating-point operations of one token, without the head.
        head_flops: Those of the head.
        hidden_size: The width of a state.
        training_pass_count: Forward tokens for each training token: 3, or 2 if most weights are frozen.
        document_lengths: Of all the protocol's documents.
        context_length: Of the protocol.
        widest_stride: The largest stride that a probe may take.
    """

    backbone_flops: float
    head_flops: float
    hidden_size: int
    training_pass_count: int
    document_lengths: Sequence[int]
    context_length: int
    widest_stride: int

    @property
    def shared_probe_tokens(self) -> int:
        """The forward tokens of a probe whose documents all pass the stride check at once."""
        windows = sum(self._count_window_tokens(length, self.widest_stride) for length in self.document_lengths)
        return windows + len(self.document_lengths) * self.context_length + _CHECK_TOKEN_COUNT

    @property
    def exact_document_tokens(self) -> int:
        """The forward tokens of the first document with exact windows."""
        return self._count_window_tokens(self.document_lengths[0], 1)

    def compute_probe_cost(self, forward_tokens: float) -> float:
        """Return the cost of a probe that ran `forward_tokens`.

        The head runs once for each state and not for each forward token. In all but the smallest models that
        saves more than the pair distances cost, and the saving is not counted.
        """
        geometry_flops = sum(length * (self.head_flops + length * self.hidden_size) for length in self.document_lengths)
        flops = forward_tokens * self.backbone_flops + geometry_flops
        return max(forward_tokens, flops / (self.backbone_flops + self.head_flops))

    def _count_window_tokens(self, length: int, stride: int) -> int:
        later_window_count = -(-max(0, length - self.context_length) // stride)
        return min(length, self.context_length) + later_window_count * self.context_length
