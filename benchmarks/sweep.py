"""Times `sweep` and `watch` on 100 checkpoints: `python benchmarks/sweep.py [COUNT]`.

The model is a Llama of 1.1 million parameters and the probe is small, so that the commands' own cost shows.
"""

import contextlib
import io
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import geomcallback
from geomcallback.cli.main import main as run_command

SIZES = {"tokens": 256, "context": 16, "stride": 4}


def time_call(function: Callable[..., object], *arguments: object, **options: object) -> float:
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        function(*arguments, **options)
    return round(time.perf_counter() - start_time, 2)


def time_commands(run: Path, count: int) -> dict[str, float]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1800, **sizes))
    np.save(texts := run / "ids.npy", np.random.default_rng(0).integers(3, 1800, (2, 256)))
    for step in range(100, 100 * count + 1, 100):
        time_call(model.save_pretrained, directory := run / f"checkpoint-{step}")
        logs = [{"step": index, "loss": 7.0} for index in range(10, step + 1, 10)]
        (directory / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": logs}))

    def run_and_check(command: str, output: str, *options: str) -> None:
        flags = [f"--{name}={value}" for name, value in SIZES.items()]
        status = run_command([command, str(run), str(texts), f"--output={run / output}", *flags, *options])
        assert status == 0 and len(geomcallback.read_history(run / output).history) == count

    def measure_in_memory(repeat_count: int) -> None:
        for _ in range(repeat_count):
            geomcallback.measure(model, texts, repetition=True, **SIZES)

    measure_in_memory(1)
    return {
        "measure_in_memory": time_call(measure_in_memory, count),
        "sweep": time_call(run_and_check, "sweep", "swept"),
        "sweep_resumed": time_call(run_and_check, "sweep", "swept"),
        "watch": time_call(run_and_check, "watch", "watched", "--poll=0.01", "--idle-timeout=0"),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(json.dumps(time_commands(Path(temporary_directory), int(sys.argv[1]) if len(sys.argv) > 1 else 100)))
