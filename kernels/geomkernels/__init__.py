"""The two expensive operations, each with a Triton kernel and a PyTorch implementation, and their helpers."""

from geomkernels.backend import wait_for_compilation
from geomkernels.chunks import concatenate_chunks
from geomkernels.head_logsumexp import head_logsumexp, iter_vocabulary_blocks
from geomkernels.matmul import linear, rounded_linear
from geomkernels.pair_scan import PairScan, scan_pairs
from geomkernels.precision import force_float32_matmul, to_float64

__all__ = [
    "PairScan",
    "concatenate_chunks",
    "force_float32_matmul",
    "head_logsumexp",
    "iter_vocabulary_blocks",
    "linear",
    "rounded_linear",
    "scan_pairs",
    "to_float64",
    "wait_for_compilation",
]
