"""The callback's cost on the clock, in each trainer, with default options.

python -m benchmarks.overhead MODEL [--tokens N] [--steps N]

With --steps the run is planned for N tokens and cut short, which suffices for the cost of a step with no measurement.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import torch

from benchmarks.common import CPU_FILE, record
from examples import speeches
from geomcallback import GeomCallback
from tests.models import build_tiny_model
from tests.training import TRAINERS, SimulatedCrash, TrainingRun

SEQUENCE_LENGTH = 512
GPT2_SIZE = {
    "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 12,
    "num_key_value_heads": 12, "vocab_size": 50_304,
}  # fmt: skip
MODELS = {  # the config, and the rows in a batch
    "smallest": ({"vocab_size": speeches.VOCAB_SIZE, "num_hidden_layers": 1}, 4),
    "160M": (GPT2_SIZE, 64),
}
HAS_GPU = torch.cuda.is_available()


def measure_overhead(integration, name, token_count, last_step, tokenizer, rows):
    config, batch_size = MODELS[name]
    seconds_by_step = defaultdict(float)

    def build_timed_hook(hook):
        def timed_hook(*args, **kwargs):
            if HAS_GPU:
                torch.cuda.synchronize()  # or the step's queued work would count as the callback's
            start_time = time.perf_counter()
            hook(*args, **kwargs)
            seconds_by_step[run.last_step] += time.perf_counter() - start_time

        return timed_hook

    def stop_early(step, model):
        if step == last_step:
            raise SimulatedCrash

    options = {"logging_steps": 500, "bf16": HAS_GPU}
    if integration != "huggingface":
        options = {"precision": "bf16-mixed" if HAS_GPU else 32, "limit_val_batches": 0}
    with ExitStack() as stack:
        run = TrainingRun(
            integration,
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            {},
            steps=-(-token_count // (batch_size * SEQUENCE_LENGTH)),
            model=build_tiny_model(**config),
            training=[{"input_ids": row, "labels": row} for row in rows],
            evaluation=None,
            tokenizer=tokenizer,
            after_update=stop_early,
            options=options,
            batch=batch_size,
        )
        for hook in [hook for hook in vars(type(GeomCallback())) if hook.startswith("on_")]:
            stack.enter_context(mock.patch.object(GeomCallback, hook, build_timed_hook(getattr(GeomCallback, hook))))
        start_time = time.perf_counter()
        with suppress(SimulatedCrash):
            run.run_training()
        training_seconds = time.perf_counter() - start_time - sum(seconds_by_step.values())
    callback = run.callback
    measured_steps = {entry.step for entry in (*callback.history, *callback.health_checks)}
    idle_seconds = [seconds for step, seconds in seconds_by_step.items() if step not in measured_steps]
    values = {
        "step_seconds": training_seconds / run.last_step,
        "idle_microseconds": 1e6 * statistics.median(idle_seconds),
    }
    if not last_step:
        values |= {
            "training_tokens": token_count,
            "dimension_count": sum(probe.corr_dim == probe.corr_dim for probe in callback.history),
            "health_check_count": len(callback.health_checks),
            "overhead": sum(seconds_by_step.values()) / training_seconds,
        }
    record("gpu" if HAS_GPU else CPU_FILE, f"overhead, {name}, {integration}", **values)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--tokens", type=int, default=300_000_000)
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    tokenizer, training_rows, _ = speeches.load_data()
    ids = training_rows.flatten()
    rows = ids[: len(ids) // SEQUENCE_LENGTH * SEQUENCE_LENGTH].view(-1, SEQUENCE_LENGTH)
    for trainer in TRAINERS:
        measure_overhead(trainer, arguments.model, arguments.tokens, arguments.steps, tokenizer, rows)
