import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geomcallback import Stage, detect_stages
from tests.detection.curves import SHAPES, build_probe_steps, simulate_curve, simulate_late_rise


def list_kinds(result):
    return [alert.kind for alert in result.alerts]


def list_stage_sequence(result):
    return [stage for stage, _ in itertools.groupby(result.stages) if stage != "undetermined"]


@pytest.mark.parametrize("documents", [1, 4])
def test_stages_of_the_paper_come_in_order(documents):
    steps, dimensions, perplexity = simulate_curve("large", 0, documents)
    result = detect_stages(steps, dimensions.squeeze(), perplexity)
    assert list_stage_sequence(result) == ["local", "long_range", "compression"]
    assert result.stages[0] == "undetermined"
    assert [int(stage) for stage in Stage] == [0, 1, 2, 3, 4]


def test_ten_probes_are_enough_to_show_the_stages():
    steps = [0, 23, 47, 94, 188, 375, 750, 1500, 2250, 3000]  # from a run of the demo
    dimensions = [4.70, 4.61, 6.03, 4.30, 5.13, 5.20, 4.40, 4.32, 4.48, 4.35]
    perplexity = [2096, 1233, 551, 228, 102, 76, 54, 42, 37, 35]
    result = detect_stages(steps, dimensions, perplexity, stride=[1] * 5 + [4] * 5)
    assert (list_stage_sequence(result), result.alerts) == (["local", "long_range", "compression"], [])


def test_flat_curve_stays_undetermined():
    assert list_stage_sequence(detect_stages(*simulate_curve("flat", 0))) == []


@pytest.mark.parametrize("shape", SHAPES)
def test_healthy_curves_raise_nothing(shape):
    assert [seed for seed in range(8) if detect_stages(*simulate_curve(shape, seed, 1 + seed % 2 * 3)).alerts] == []


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_late_rise_is_caught_once_and_in_time(shape, seed):
    *curve, reached_index = simulate_late_rise(shape, seed)
    result = detect_stages(*curve, np.linspace(0.9, 0.5, len(curve[0])))
    (alert,) = result.alerts
    assert (alert.kind, result.stages[-1]) == ("capacity_boundary", "capacity_boundary")
    assert curve[0][105] < alert.since <= alert.step <= curve[0][reached_index + 5]
    assert "Repetition accuracy" in alert.message and f"Since step {alert.since}" in alert.message
    assert curve[0][np.argmin(result.guarded_loss)] < alert.step


@given(st.integers(1, 199), st.integers(0, 9))
def test_label_never_depends_on_later_probes(cut, seed):
    curve = [column[::4] for column in simulate_late_rise("large", seed)[:3]]
    full, start = detect_stages(*curve), detect_stages(*(column[: cut // 4] for column in curve))
    assert start.stages == full.stages[: cut // 4]
    assert start.alerts == full.alerts[: len(start.alerts)]


def test_rise_with_worsening_perplexity_is_no_capacity_boundary():
    steps, dimensions, perplexity, _ = simulate_late_rise("large", 0)
    perplexity[100:] *= np.exp(np.linspace(0, 2, len(steps) - 100))
    assert list_kinds(detect_stages(steps, dimensions, perplexity)) == []


def test_change_of_stride_is_neither_rise_nor_collapse():
    steps, dimensions, perplexity = simulate_curve("no compression", 0)
    late = np.arange(len(steps)) >= 150
    for jump, strides, kind in ((1, (64, 1), "capacity_boundary"), (-2, (1, 64), "collapse")):
        curve = (steps, dimensions + jump * late[:, None], perplexity)
        assert list_kinds(detect_stages(*curve)) == [kind]
        assert list_kinds(detect_stages(*curve, stride=np.where(late, strides[1], strides[0]))) == []


def test_collapse_follows_a_fall_of_dimension_or_radius():
    steps, dimensions, perplexity = simulate_curve("large", 1)
    late = np.arange(len(steps)) >= 120
    for result in (
        detect_stages(steps, dimensions - 1.5 * late[:, None], perplexity),
        detect_stages(steps, dimensions, perplexity, recurrence_radius=np.where(late, 0.05, 0.3)),
    ):
        assert [(alert.kind, alert.since, alert.last_healthy_step) for alert in result.alerts] == [
            ("collapse", steps[120], steps[119])
        ]


def test_second_episode_is_a_second_alert():
    steps, dimensions, perplexity = simulate_curve("large", 2)
    dimensions[80:85] -= 3
    dimensions[140:] = perplexity[140:] = math.nan
    assert list_kinds(detect_stages(steps, dimensions, perplexity)) == ["collapse", "non_finite"]


def test_collapse_that_lasts_does_not_hide_the_next():
    steps, dimensions, perplexity = simulate_curve("large", 2)
    dimensions[80:] -= 2
    dimensions[140:] -= 2
    assert [alert.step for alert in detect_stages(steps, dimensions, perplexity).alerts] == [steps[80], steps[140]]


def test_fine_tuning_is_not_taken_for_a_fresh_run():
    steps, dimensions, _ = simulate_curve("shallow", 0)
    assert set(list_stage_sequence(detect_stages(steps, dimensions, 12 + 8 / np.sqrt(1 + steps)))) <= {"compression"}


def test_document_that_loses_its_fit_moves_nothing():
    steps, dimensions, perplexity = simulate_curve("no compression", 0)
    dimensions[:, 0] -= 4
    dimensions[150:, 0] = math.nan
    assert list_kinds(detect_stages(steps, dimensions, perplexity)) == []


def test_degeneration_needs_a_model_that_had_stopped_looping():
    curve = simulate_curve("flat", 0, steps=build_probe_steps(12))
    assert list_kinds(detect_stages(*curve, looping_share=np.ones(12))) == []
    (alert,) = detect_stages(*curve, looping_share=[1] * 3 + [0] * 5 + [0.75] * 4).alerts
    assert (alert.kind, alert.since, alert.step) == ("degeneration", curve[0][8], curve[0][9])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([0, 0], [5, 5], [9, 9]), "increasing"),
        (([0, 1], [5], [9, 9]), "corr_dim has shape"),
        (([0], [5], [0]), "positive"),
    ],
)
def test_invalid_input_names_the_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        detect_stages(*arguments)


def test_dimension_that_falls_while_the_loss_improves_is_compression():
    steps, perplexity = [0, 1, 2, 4, 8, 16, 32, 48, 64, 80], [258, 229, 178, 118, 54, 24, 17.8, 16.5, 15, 14]
    result = detect_stages(steps, [4.8, 4.8, 4.9, 4.6, 4.3, 4.1, 4.4, 4.39, 2.9, 2.0], perplexity, vocabulary=256)
    assert (result.alerts, result.stages[-1], np.argmin(result.guarded_loss)) == ([], "compression", 9)


def test_collapse_ends_with_its_cause_and_never_hides_a_worse_one():
    steps, dimensions, perplexity = simulate_curve("large", 2)
    dimensions[80:] -= 2
    perplexity[83:86] *= 2000
    perplexity[100:] *= 0.8
    result = detect_stages(steps, dimensions, perplexity)
    assert [(alert.step, alert.last_healthy_step) for alert in result.alerts] == [
        (steps[80], steps[79]),
        (steps[83], steps[79]),
    ]
    assert result.guarded_loss[101:] == pytest.approx(np.log(perplexity[101:]).tolist())


@given(st.lists(st.integers(1, 8), min_size=50, max_size=50))
def test_change_in_the_number_of_documents_is_no_change_in_the_model(counts):
    steps, dimensions, perplexity = simulate_curve("flat", 0, documents=8, noise=0)
    dimensions += np.arange(8)
    dimensions[np.arange(8) >= np.repeat(counts, 4)[:, None]] = math.nan
    result = detect_stages(steps[::4], dimensions[::4], perplexity[::4])
    assert (set(result.stages), result.alerts) == ({"undetermined"}, [])


@given(st.lists(st.floats(2, 9), min_size=12, max_size=12))
def test_label_never_contradicts_the_curve(dimensions):
    steps = build_probe_steps(12)
    stages = detect_stages(steps, dimensions, np.exp(2.4 + 8.5 * (1 + steps / 600) ** -0.5)).stages
    for index in range(2, len(steps)):
        assert stages[index] != "undetermined" or stages[index - 1] == "undetermined"
        if (np.diff(dimensions[index - 2 : index + 1]) > 0.5).all():
            assert stages[index] != "local"


@pytest.mark.parametrize(("perplexity_factor", "expected"), [(1, []), (1.5, ["collapse"])])
def test_missing_fit_is_a_collapse_only_beside_a_worse_loss(perplexity_factor, expected):
    steps, dimensions, perplexity = simulate_curve("flat", 0, steps=build_probe_steps(20))
    dimensions[15:] = math.nan
    perplexity[15:] *= perplexity_factor
    assert list_kinds(detect_stages(steps, dimensions, perplexity)) == expected
