"""Times every public function and command, on a small and a large input.

python -m benchmarks.interfaces
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import geomcallback as geom
from benchmarks.common import load_long_speeches, measure_seconds, record
from tests.models import PYTHIA, build_small_tokenizer, build_tiny_model, generate_markov_ids, load_pretrained


def run_command(*arguments):
    return subprocess.run([sys.executable, "-m", "geomcallback", *map(str, arguments)], check=True, capture_output=True)


def iter_cases(directory):
    model, tokenizer = load_pretrained()
    texts, joined_text = load_long_speeches(8), " ".join(load_long_speeches(8))
    for size in (500, 10_000):
        yield f"correlation_dimension, {size} x 300", partial(geom.correlation_dimension, torch.randn(size, 300))
        yield f"effective_rank, {size} x 300", partial(geom.effective_rank, torch.randn(size, 300))
        yield (
            f"score_text, {size} tokens",
            partial(geom.score_text, model, tokenizer.encode(joined_text[:99_000])[:size], tokenizer),
        )
    for size in (300, 3000):
        yield (
            f"measure_logits, {size} x 50,000",
            partial(geom.measure_logits, torch.randn(size, 9) @ torch.randn(9, 50_000)),
        )
    yield "measure, 300 tokens", partial(geom.measure, model, texts[0], tokenizer, tokens=300)
    yield "measure, 8 x 3,000 tokens", partial(geom.measure, model, texts, tokenizer, tokens=3000)
    yield "stress_test, 256 tokens", partial(geom.stress_test, model, tokenizer, tokens=256)
    for size in (50, 3000):
        dimensions = np.interp(np.linspace(0, 1, size), [0, 0.1, 0.4, 1], [9, 4.5, 8, 6.5])
        dimensions += np.random.default_rng(0).normal(0, 0.05, size)
        curves = 50 * np.arange(size), dimensions, np.geomspace(2000, 20, size)
        yield f"detect_stages, {size} probes", partial(geom.detect_stages, *curves)
    for shape in ((1, 1000), (60, 20_000)):
        yield f"fractal_exponents, {shape}", partial(geom.fractal_exponents, np.random.default_rng(0).random(shape))
    for size in (100, 10**7):
        yield f"response_entropy, {size} bytes", partial(geom.response_entropy, "Why?", (joined_text * 20)[:size])
    monitor = geom.GeomMonitor(
        build_tiny_model(), [generate_markov_ids(256)], log_dir=directory / "logs", context=4, every=1
    )
    for step in range(1, 300):
        monitor.step(step)
    for step in range(5):
        for part in (build_tiny_model(seed=step), build_small_tokenizer()):
            part.save_pretrained(directory / f"run/checkpoint-{step}")
    yield "read_history, 300 probes", partial(geom.read_history, directory / "logs")
    yield "--help", partial(run_command, "--help")
    yield "measure command, built-in prose", partial(run_command, "measure", PYTHIA)
    yield (
        "sweep command, 5 tiny checkpoints",
        partial(run_command, "sweep", directory / "run", "--tokens=512", "--context=32"),
    )
    yield (
        "report command, 300 probes",
        partial(run_command, "report", directory / "logs", "-o", directory / "page.html"),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, function in iter_cases(Path(temporary_directory)):
            record("interfaces", name, seconds=measure_seconds(function)[0])
