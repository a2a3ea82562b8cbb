"""How many dimensions the default plan gives a real model under the standard protocol.

python -m benchmarks.evidence.schedule ARCHITECTURE [TRAINING_TOKENS]

Training that many tokens takes hours on a CPU. So the run is real for its first 2.5 million tokens, where the model
learns to share windows, and 500 further steps stand for the rest. The clock does not thin the plan.
"""

import sys
import tempfile

import numpy as np
import torch

from benchmarks.common import record
from benchmarks.evidence.catalog import RunSpec
from benchmarks.evidence.corpora import load_texts, load_tokenizer
from benchmarks.evidence.training import build_model, iter_steps
from geomcallback import GeomMonitor

REAL_STEP_COUNT, FURTHER_STEP_COUNT, TOKENS_PER_STEP = 2500, 500, 1024


def count_dimensions(architecture, token_count):
    shape = {"batch_size": 2, "sequence_length": 512, "steps": REAL_STEP_COUNT + FURTHER_STEP_COUNT}
    spec = RunSpec(architecture=architecture, vocabulary="bpe", learning_rate=4e-3, **shape)
    torch.manual_seed(7)
    model, total_steps = build_model(spec), token_count // TOKENS_PER_STEP
    # The budget in forward tokens is that of the default 1%, which is 3 for every 100 training tokens.
    options = {"total_steps": total_steps, "tokens_per_step": TOKENS_PER_STEP // 100, "max_overhead": 1}
    with tempfile.TemporaryDirectory() as log_directory:
        texts, tokenizer = load_texts("prose")[1], load_tokenizer("bpe")
        monitor = GeomMonitor(
            model, texts, tokenizer, log_directory, protocol="standard", sequence_length=512, **options
        )
        planned_steps = [0, REAL_STEP_COUNT, total_steps]
        for step, _, _ in iter_steps(spec, model, "cpu"):
            monitor.step(round(np.interp(step, [0, REAL_STEP_COUNT, spec.steps], planned_steps)))
        monitor.close()
    document_counts = [len(probe.measured_documents) for probe in monitor.history if probe.corr_dim == probe.corr_dim]
    forward_tokens = sum(probe.scalars["geom_probe/forward_tokens"] for probe in monitor.history)
    forward_tokens += sum(check.forward_tokens for check in monitor.health_checks)
    record(
        "schedule",
        f"{architecture}, {token_count:,} tokens",
        probe_count=len(monitor.history),
        dimension_count=len(document_counts),
        median_document_count=int(np.median(document_counts)),
        health_check_count=len(monitor.health_checks),
        fraction_of_training=forward_tokens / (3 * token_count),
        alert_count=len(monitor.alerts),
    )


if __name__ == "__main__":
    count_dimensions(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 100_000_000)
