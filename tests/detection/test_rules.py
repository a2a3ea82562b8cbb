"""Each rule and the engine, on records written by hand and with no model."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geomcallback import HealthRecord, ProbeRecord
from geomcallback.detection.detector import Detector
from geomcallback.detection.rules import build_rules
from geomcallback.detection.triggers import StepSignals, StepWatcher

COUNT = 40
FALLING = 2 + np.exp(-np.arange(COUNT) / 4)
RAMP = np.clip(np.arange(COUNT) - 20, 0, None)  # rises by 1 with each check from step 400


def build_checks(**series):
    """A scheduled check every 20 steps. `series` replaces fields of a healthy run."""
    healthy = {"held_out_loss": FALLING, "training_loss": FALLING, "predictive_entropy": FALLING}
    healthy |= {"max_attention_logit": 20, "mean_logit": -2, "logit_spacing": 0.01, "causality_leak": 0}
    columns = {name: np.broadcast_to(values, COUNT) for name, values in (healthy | series).items()}
    return [
        HealthRecord(step=20 * index, **{name: float(x[index]) for name, x in columns.items()})
        for index in range(COUNT)
    ]


def build_probe(step, perplexity, **fields):
    measures = {"geom/perplexity": perplexity}
    return ProbeRecord(
        step=step,
        corr_dim=4,
        perplexity=perplexity,
        document_dimensions=(4,),
        strides=(1,),
        measures=measures,
        **fields,
    )


def detect(records, rules=None, **options):
    detector, alerts = Detector(rules or build_rules(None), 256, **options), []
    for record in sorted(records, key=lambda record: record.step):
        observe = detector.observe_probe if isinstance(record, ProbeRecord) else detector.observe_health
        alerts += observe(record)[1]
    return alerts, detector


def summarize(records, **options):
    return [(alert.kind, alert.severity) for alert in detect(records, **options)[0]]


def build_spike(loss, step=410):
    return HealthRecord(step=step, held_out_loss=loss, is_scheduled=False, trigger="spike", trigger_step=step)


MEMORIZATION = {
    "held_out_loss": FALLING + 0.06 * RAMP,
    "training_loss": FALLING - 0.08 * RAMP,
    "predictive_entropy": FALLING - 0.08 * RAMP,
}
CASES = {
    "healthy": ({}, []),
    "growing logits": ({"max_attention_logit": 20 * 2.0**RAMP}, [("attention_logit_growth", "warning")]),
    "large logits from the start": ({"max_attention_logit": 13_500 + 500 * RAMP}, []),
    "drift": ({"mean_logit": -2 - 20 * RAMP, "logit_spacing": 0.1 * RAMP}, [("logit_drift", "warning")]),
    "offset from the start": ({"mean_logit": 1051 + RAMP, "logit_spacing": 8}, []),
    "memorization": (MEMORIZATION, [("overfitting", "warning"), ("overfitting", "critical")]),
    "easier mixture": ({"held_out_loss": FALLING + 0.3 * (RAMP > 0), "training_loss": FALLING - 0.5 * (RAMP > 0)}, []),
    "harder mixture": ({"held_out_loss": FALLING + 0.3 * (RAMP > 0), "training_loss": FALLING + 0.5 * (RAMP > 0)}, []),
    "both worsen": (
        {"held_out_loss": FALLING + 0.02 * RAMP, "training_loss": FALLING + 0.02 * RAMP},
        [("regression", "warning")],
    ),
    "divergence": (
        {
            "max_attention_logit": 20 * 3.0**RAMP,
            "held_out_loss": FALLING + 0.02 * RAMP,
            "training_loss": FALLING + 0.02 * RAMP,
        },
        [("attention_logit_growth", "warning")],
    ),
    "leak": ({"causality_leak": 0.01 * RAMP}, [("causality_leak", "critical")]),
}


@pytest.mark.parametrize("case", CASES)
def test_one_cause_gives_one_alert_of_the_most_specific_kind(case):
    series, expected = CASES[case]
    alerts = detect(build_checks(**series))[0]
    assert [(alert.kind, alert.severity) for alert in alerts] == expected
    assert all(alert.action and 380 <= alert.last_healthy_step < alert.since <= alert.step for alert in alerts)


def test_memorization_is_no_collapse():
    probes = [
        build_probe(step, math.exp(loss), training_loss=training)
        for step, loss, training in ((400, 2, 2), (780, 3.3, 1))
    ]
    assert {kind for kind, _ in summarize(build_checks(**MEMORIZATION) + probes)} == {"overfitting"}


def test_builtin_prose_may_worsen_in_a_fine_tune():
    probes = [build_probe(0, 20), build_probe(8, 90, training_loss=3), build_probe(16, 400, training_loss=2)]
    assert summarize(build_checks(**MEMORIZATION) + probes, measures_builtin_text=True) == []


@pytest.mark.parametrize(
    ("harm", "lasting_harm", "expected", "final_level"),
    [(0.1, 0, [], 0), (2, 0, ["warning"], 0), (2, 0.3, ["warning", "critical"], 2), (2, 1, ["warning", "critical"], 2)],
)
def test_spike_alerts_if_harmful_and_escalates_unless_it_heals(harm, lasting_harm, expected, final_level):
    alerts, detector = detect([*build_checks(held_out_loss=FALLING + lasting_harm * (RAMP > 0)), build_spike(2 + harm)])
    assert [(alert.kind, alert.severity, alert.since, alert.last_healthy_step) for alert in alerts] == [
        ("loss_spike", severity, 410, 408) for severity in expected
    ]
    assert detector.engine.level == final_level


def test_steps_inside_an_earlier_fault_are_not_healthy():
    engine = detect([*build_checks(), build_spike(5)])[1].engine
    assert [engine.is_healthy(step) for step in (408, 409, 419, 420)] == [True, False, False, True]


def test_lost_copying_is_a_regression():
    accuracies = [0, 0.5, 0.9, 0.85, 0.3, 0.2]
    (alert,) = detect([build_probe(100 * index, 20, repetition_accuracy=x) for index, x in enumerate(accuracies)])[0]
    assert (alert.kind, alert.step, alert.last_healthy_step) == ("regression", 500, 300) and "90%" in alert.message


def test_failing_rule_costs_no_other(caplog):
    @dataclass(frozen=True)
    class FailingRule:
        kind, action, causes = "failing", "", ()

        def detect(self, evidence):
            raise ZeroDivisionError

    alerts = detect(build_checks(causality_leak=0.01 * RAMP), [FailingRule(), *build_rules(None)])[0]
    assert [alert.kind for alert in alerts] == ["causality_leak"] and caplog.text.count("run the failing rule") == 1


@given(st.sampled_from(list(CASES)), st.integers(1, COUNT - 1))
def test_replay_gives_the_alerts_of_an_uninterrupted_run(case, cut):
    checks = build_checks(**CASES[case][0])
    resumed = Detector(build_rules(None), 256)
    resumed.replay(checks[:cut])
    later_alerts = [alert for check in checks[cut:] for alert in resumed.observe_health(check)[1]]
    assert detect(checks[:cut])[0] + later_alerts == detect(checks)[0]


@given(st.integers(0, 1000), st.integers(130, 400))
def test_step_watcher_triggers_whenever_a_six_sigma_rule_does(seed, spike_step):
    losses = 3 + 0.1 * np.random.default_rng(seed).standard_normal(spike_step)
    losses[-1] = losses[-129:-1].mean() + 6 * losses[-129:-1].std()
    watcher = StepWatcher()
    triggers = [watcher.observe(StepSignals(step, loss, None)) for step, loss in enumerate(losses)]
    assert triggers[-1] == "spike" and sum(map(bool, triggers)) <= 4


@pytest.mark.parametrize(
    ("loss", "grad_norm", "may_be_skipped", "expected"),
    [
        (math.nan, 1, False, "non_finite"),
        (1, math.inf, False, "non_finite"),
        (1, math.inf, True, None),
        (math.inf, math.inf, True, "overflow"),
        (1, math.inf, None, "overflow"),
        (math.nan, None, None, "non_finite"),
    ],
)
def test_step_watcher_leaves_a_skipped_step_to_a_health_check(loss, grad_norm, may_be_skipped, expected):
    assert StepWatcher().observe(StepSignals(1, loss, grad_norm, may_be_skipped)) == expected


def test_abrupt_memorization_is_overfitting_and_no_spike():
    fall = HealthRecord(step=790, held_out_loss=3, is_scheduled=False, trigger="fall", trigger_step=790, trigger_loss=1)
    assert summarize([*build_checks(), fall]) == [("overfitting", "warning")]


def test_spike_escalates_the_warning_that_predicted_it():
    records = [*build_checks(max_attention_logit=20 * 2.0**RAMP), build_spike(3, 790)]
    assert summarize(records) == [("attention_logit_growth", "warning"), ("attention_logit_growth", "critical")]
