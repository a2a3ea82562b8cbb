"""Simulated curves with the paper's shapes."""

import numpy as np

from geomcallback.planning.schedule import build_log_linear_steps

TOTAL_STEPS = 143_000
# Steps and dimensions, read off Figure 5 of Du and Tanaka-Ishii (2025), then variations on them.
SHAPES = {
    "large": ([0, 8, 256, 4000, TOTAL_STEPS], [9.3, 9.2, 4.7, 7.8, 6.6]),
    "shallow": ([0, 8, 256, 3000, TOTAL_STEPS], [6.4, 6.4, 6.1, 7.0, 6.6]),
    "late second stage": ([0, 8, 256, 1000, 30_000, TOTAL_STEPS], [9.0, 9.0, 4.6, 4.7, 7.5, 6.9]),
    "no compression": ([0, 8, 256, 5000, TOTAL_STEPS], [8.7, 8.7, 5.0, 6.8, 6.8]),
    "flat": ([0, TOTAL_STEPS], [6.4, 6.4]),
}


def build_probe_steps(probe_count=200):
    return np.array(build_log_linear_steps(probe_count, TOTAL_STEPS))


def simulate_curve(shape, seed, documents=4, noise=0.1, steps=None):
    """Steps, [probes, documents] dimensions whose mean has the given noise, and perplexity."""
    steps = build_probe_steps() if steps is None else steps
    generator = np.random.default_rng(seed)
    knots, values = SHAPES[shape]
    mean = np.interp(np.log1p(steps), np.log1p(knots), values)
    offsets = generator.normal(0, 0.7, documents)
    dimensions = mean[:, None] + offsets - offsets.mean()
    dimensions += generator.normal(0, noise * documents**0.5, dimensions.shape)
    loss = 2.4 + 8.5 * (1 + steps / 60) ** -0.5 + generator.normal(0, 0.003, len(steps))
    return steps, dimensions, np.exp(loss)


def simulate_late_rise(shape, seed, documents=4):
    """A curve that ends 0.8 above its level at the onset, and the index at which it gets there."""
    steps, dimensions, perplexity = simulate_curve(shape, seed, documents)
    generator = np.random.default_rng([seed, 1])
    onset, length = generator.integers(110, 150), generator.choice([1, 5, 15, 40])
    clean = simulate_curve(shape, seed, documents, noise=0)[1].mean(1)
    rise = 0.8 * np.clip((np.arange(len(steps)) - onset) / length, 0, 1) + np.maximum(clean[onset] - clean, 0) * (
        steps > steps[onset]
    )
    return steps, dimensions + rise[:, None], perplexity, onset + length
