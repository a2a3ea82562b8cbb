"""`dimension_stderr` against the scatter of repeated samples from known attractors and manifolds."""

import numpy as np
import pytest

from geomcallback import correlation_dimension

SAMPLE_COUNT, POINT_COUNT, TRANSIENT_STEPS = 40, 1500, 300


def iterate_map(step, start):
    """Return [samples, points, coordinates] from `start` [coordinates, samples]."""
    states = [start]
    for _ in range(TRANSIENT_STEPS + POINT_COUNT):
        states.append(np.array(step(*states[-1])))
    return np.transpose(states[-POINT_COUNT:], (2, 0, 1))


def integrate_flow(derivative, start, time_step, substep_count):
    def step(*state):
        state, size = np.array(state), time_step / substep_count
        for _ in range(substep_count):  # the midpoint method
            state = state + size * np.array(derivative(*state + size / 2 * np.array(derivative(*state))))
        return state

    return iterate_map(step, start)


def generate_samples(name):
    generator = np.random.default_rng(1)
    start = generator.random((3, SAMPLE_COUNT))
    if name == "lorenz":
        return integrate_flow(lambda x, y, z: (10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z), start + 5, 0.1, 10)
    if name == "roessler":
        return integrate_flow(lambda x, y, z: (-y - z, x + 0.2 * y, 0.2 + z * (x - 5.7)), start, 0.5, 10)
    if name == "henon":
        return iterate_map(lambda x, y: (1 - 1.4 * x * x + y, 0.3 * x), 0.1 * start[:2])
    points = generator.standard_normal((SAMPLE_COUNT, POINT_COUNT, {"sphere": 3, "five_sphere": 6}[name]))
    return points / np.linalg.norm(points, axis=2, keepdims=True)


@pytest.mark.parametrize(
    ("name", "dimension"), [("lorenz", 2.05), ("roessler", 1.9), ("henon", 1.21), ("sphere", 2), ("five_sphere", 5)]
)
def test_dimension_stderr_matches_scatter_and_covers_known_dimension(name, dimension):
    fits = [correlation_dimension(points) for points in generate_samples(name)]
    values, errors = np.array([(fit.dimension, fit.dimension_stderr) for fit in fits]).T
    ratio, coverage = np.sqrt(np.mean(errors**2)) / values.std(ddof=1), np.mean(abs(values - dimension) < 2 * errors)
    assert 0.7 < ratio < 1.5 and coverage >= (0.75 if name in ("lorenz", "roessler") else 0.9)
