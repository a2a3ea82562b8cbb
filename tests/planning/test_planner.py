"""The planner, run against simulated costs with no model."""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geomcallback.planning.clock import ClockBudget
from geomcallback.planning.cost import CostModel
from geomcallback.planning.planner import Planner, Progress
from geomcallback.planning.protocols import PROTOCOL_SIZES, RunShape
from geomcallback.planning.schedule import build_log_linear_steps

HEALTH_TOKENS = 1536


def build_planner(total_tokens, total_steps, protocol="standard", **options):
    size = PROTOCOL_SIZES[protocol]
    costs = CostModel(
        backbone_flops=2 * 85e6,
        head_flops=2 * 768 * 50_000,
        hidden_size=768,
        training_pass_count=3,
        document_lengths=[size.document_length] * size.document_count,
        context_length=size.context_length,
        widest_stride=256 if protocol == "standard" else 4,
    )
    run = RunShape(total_steps=total_steps, tokens_per_step=total_tokens // total_steps)
    skips = protocol == "standard"
    return Planner(
        run=run, costs=costs, health_tokens=HEALTH_TOKENS, max_overhead=0.01, may_skip_documents=skips, **options
    )


@dataclass
class Simulation:
    probe_steps: list = field(default_factory=list)
    dimension_steps: list = field(default_factory=list)
    health_steps: list = field(default_factory=list)
    spent_tokens: float = 0


def simulate(planner, exact_until_tokens=3e6, **progress_options):
    """The model needs exact windows up to `exact_until_tokens`, and then takes the widest stride."""
    result, progress, costs, run = Simulation(), Progress(**progress_options), planner.costs, planner.run
    probe_step = 0
    while (step := min(probe_step, planner.get_next_health_step(progress))) <= run.total_steps:
        if step == planner.get_next_health_step(progress):
            result.health_steps.append(step)
            progress = replace(progress, last_health_step=step, spent_tokens=progress.spent_tokens + HEALTH_TOKENS)
        if step == probe_step:
            limits, cost, count = planner.get_probe_limits(step, progress), 1.1 * costs.shared_probe_tokens, 8
            if step * run.tokens_per_step < exact_until_tokens:
                affordable = ((limits.token_budget or math.inf) - cost) / costs.exact_document_tokens
                count = int(min(max(limits.min_document_count, affordable), len(costs.document_lengths)))
                cost += count * costs.exact_document_tokens
            result.probe_steps.append(step)
            result.dimension_steps += [step] * (count > 0)
            spent = {"spent_tokens": progress.spent_tokens + cost, "last_probe_cost": cost}
            progress = replace(progress, last_probe_step=step, last_probe_was_limited=not count, **spent)
            probe_step = planner.get_next_probe_step(progress)
    result.spent_tokens = progress.spent_tokens
    return result


@pytest.mark.parametrize(
    ("total_tokens", "min_count"), [(10**8, 50), (3 * 10**8, 100), (25 * 10**8, 200), (10**12, 200)]
)
@pytest.mark.parametrize("total_steps", [400, 1526, 143_000])
def test_standard_protocol_is_dense_within_the_budget(total_tokens, min_count, total_steps):
    planner = build_planner(total_tokens, total_steps)
    result = simulate(planner)
    assert len(result.dimension_steps) >= min_count and result.probe_steps[-1] == total_steps
    assert result.spent_tokens <= planner.total_budget
    assert (result.dimension_steps[0] == 0) == (total_tokens > 10**9)
    late_gaps = [after - before for before, after in pairwise(result.probe_steps) if before > total_steps / 4]
    assert max(late_gaps) <= 2 * min(late_gaps) + 1


@pytest.mark.parametrize(("total_tokens", "min_count"), [(10**8, 10), (5 * 10**8, 15), (25 * 10**8, 80)])
def test_model_that_never_shares_windows_gets_what_the_budget_allows(total_tokens, min_count):
    planner = build_planner(total_tokens, 5000)
    result = simulate(planner, math.inf)
    assert len(result.dimension_steps) >= min_count
    assert len(result.dimension_steps) == 10 or result.spent_tokens <= planner.total_budget


@given(
    st.integers(1, 10**6),
    st.integers(100, 10**6),
    st.sampled_from(["small", "standard"]),
    st.sampled_from([0, math.inf]),
)
def test_any_run_gets_ten_dimensions_and_its_health_checks(total_steps, tokens_per_step, protocol, min_gap):
    result = simulate(build_planner(total_steps * tokens_per_step, total_steps, protocol), min_gap=min_gap)
    assert result.probe_steps == sorted(set(result.probe_steps)) and result.probe_steps[-1] == total_steps
    assert min(9, total_steps) <= len(result.dimension_steps) <= 300
    assert (
        len(result.health_steps) >= 50
        if total_steps >= 1000
        else result.health_steps[:-1] == [*range(0, total_steps, 20)]
    )


def test_early_probes_of_a_long_run_are_spaced_in_the_logarithm():
    steps = simulate(build_planner(3 * 10**11, 143_000)).probe_steps
    assert steps[1] <= 8 and all(after <= 2 * before for before, after in pairwise(steps[1:]))


@pytest.mark.parametrize(("total_tokens", "protocol"), [(10**8, "standard"), (10**6, "small")])
def test_probes_prefer_checkpoint_steps(total_tokens, protocol):
    steps = simulate(build_planner(total_tokens, 3000, protocol), checkpoint_interval=700).probe_steps
    assert len({700, 1400, 2100, 2800} & set(steps)) >= (4 if protocol == "standard" else 3)


def test_fixed_interval_measures_every_document():
    result = simulate(build_planner(10**8, 10, probe_interval=4), math.inf, checkpoint_interval=3)
    assert result.dimension_steps == [0, 4, 8, 10]


def test_run_of_unknown_length_probes_at_doubling_steps_then_every_thousand():
    planner, steps = replace(build_planner(10, 10, "small"), run=RunShape()), [0]
    while steps[-1] < 3000:
        steps.append(planner.get_next_probe_step(Progress(last_probe_step=steps[-1])))
    assert steps == [0, *(2**power for power in range(11)), 2024, 3024]


@given(st.integers(10, 200), st.integers(1, 10**7))
def test_log_linear_steps_have_their_count_and_end_on_the_last_step(probe_count, total_steps):
    steps = build_log_linear_steps(probe_count, total_steps)
    assert (steps[0], steps[-1], len(steps)) == (0, total_steps, min(probe_count, total_steps + 1))


@pytest.mark.parametrize("seconds", [10, 30, 80])
def test_clock_thins_slow_probes_to_the_budget(seconds):
    planner, clock = build_planner(10**11, 100_000), ClockBudget(0.01, seconds, seconds)
    step, count = 0, 1
    while step < 100_000:
        progress = Progress(last_probe_step=step, min_gap=clock.compute_min_gap(100_000 - step))
        step = clock.step_count = clock.training_seconds = planner.get_next_probe_step(progress)
        clock.measurement_seconds += seconds
        count += 1
    assert 0.8 * 1000 / seconds <= count <= max(1000 / seconds + 1, 16)


@pytest.mark.parametrize(
    ("steps", "tokens_per_step", "name"), [(1000, 10**5, "standard"), (999, 10**5, "small"), (None, 10**9, "small")]
)
def test_default_protocol_depends_on_the_training_tokens_alone(steps, tokens_per_step, name):
    assert RunShape(total_steps=steps, tokens_per_step=tokens_per_step).default_protocol_name == name
