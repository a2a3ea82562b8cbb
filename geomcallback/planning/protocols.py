"""The named protocols, and which one a run gets by default."""

from dataclasses import dataclass

STANDARD_PROTOCOL_MIN_TOKENS = 100_000_000


@dataclass(frozen=True)
class ProbeSize:
    """The sizes of a protocol, before the texts cap them."""

    document_count: int
    document_length: int
    context_length: int


PROTOCOL_SIZES = {"standard": ProbeSize(8, 2048, 512), "small": ProbeSize(4, 1024, 32)}
SWEEP_SIZE = ProbeSize(16, 4096, 512)  # for checkpoints of a run that had no callback


@dataclass(frozen=True, kw_only=True)
class RunShape:
    """What the trainer knows of the run. None means unknown.

    Attributes:
        total_steps: The planned number of optimizer steps.
        tokens_per_step: The training tokens of one step, over all ranks.
        sequence_length: The length of the longest training sequences.
        checkpoint_interval: The steps between the trainer's checkpoints.
    """

    total_steps: int | None = None
    tokens_per_step: int | None = None
    sequence_length: int | None = None
    checkpoint_interval: int | None = None

    @property
    def total_tokens(self) -> int:
        """The planned training tokens, or 0 if unknown."""
        return (self.total_steps or 0) * (self.tokens_per_step or 0)

    @property
    def default_protocol_name(self) -> str:
        """The protocol of a run without the `protocol` option."""
        return "standard" if self.total_tokens >= STANDARD_PROTOCOL_MIN_TOKENS else "small"
