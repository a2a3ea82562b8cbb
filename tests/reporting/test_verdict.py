import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geomcallback import read_history
from geomcallback.history.records import Failure, HealthRecord, Stage
from geomcallback.reporting.episodes import list_episodes
from geomcallback.reporting.verdict import build_verdict
from tests.reporting.histories import (
    STORED_DIRECTORY,
    build_alert,
    build_history,
    build_probe,
    generate_entries,
    save_rolled_back_run,
)


def get_verdict(run_history):
    return build_verdict(run_history, list_episodes(run_history))


def list_statuses(run_history):
    return [(episode.alert.kind, episode.status) for episode in list_episodes(run_history)]


def test_verdict_of_healthy_run_names_its_stage():
    verdict = get_verdict(build_history(*generate_entries()))
    assert (verdict.status, verdict.rollback_target, verdict.notes) == ("no alert", "", ())
    assert verdict.summary.startswith("At step 1,000, in the compression stage")


def test_verdict_of_collapsed_run_has_fault_stage_checkpoint_and_action():
    verdict = get_verdict(build_history(*generate_entries(collapse_step=700)))
    assert verdict.status == "critical" and verdict.notes == ()
    assert verdict.summary == (
        "Collapse since step 700, which interrupted the compression stage. "
        "The correlation dimension fell from 6.10 to 2.40."
    )
    assert verdict.rollback_target == "out/checkpoint-500 (the last healthy step was 650)"
    assert verdict.action == "Roll back, then lower the learning rate."


@pytest.mark.parametrize(
    ("last_healthy_step", "expected"), [(0, "use one from step 0 or earlier"), (None, "no step was healthy")]
)
def test_verdict_says_why_there_is_no_checkpoint(last_healthy_step, expected):
    alert = build_alert(step=10, checkpoint=None, last_healthy_step=last_healthy_step)
    assert expected in get_verdict(build_history(build_probe(10, alert_level=2), alert)).rollback_target


def test_escalation_is_one_episode():
    run_history = build_history(
        build_probe(100, alert_level=1),
        build_alert("attention_logit_growth", 100, 80, severity="warning"),
        build_probe(200, alert_level=2),
        build_alert("attention_logit_growth", 200, 80),
        build_probe(300, alert_level=2),
    )
    assert list_statuses(run_history) == [("attention_logit_growth", "in force")]
    verdict = get_verdict(run_history)
    assert verdict.status == "critical"
    assert verdict.summary.startswith("Attention logit growth since step 80, now in the compression stage")


def test_verdict_follows_health_check_after_last_probe():
    entries = [
        build_probe(100),
        HealthRecord(step=120, alert_level=1),
        build_alert("loss_spike", 120, severity="warning"),
    ]
    assert get_verdict(build_history(*entries)).status == "warning"
    recovered = get_verdict(build_history(*entries, HealthRecord(step=140)))
    assert (recovered.status, recovered.rollback_target) == ("recovered", "")
    assert recovered.notes == ("Ended: loss spike from step 120.",)


def test_ended_critical_alert_does_not_hide_warning():
    run_history = build_history(
        build_probe(100, alert_level=1),
        build_alert("logit_drift", 100, severity="warning"),
        build_probe(200, alert_level=2),
        build_alert("collapse", 200),
        build_probe(300, alert_level=2),
    )
    assert list_statuses(run_history) == [("logit_drift", "possibly in force"), ("collapse", "in force")]
    assert get_verdict(run_history).summary.startswith("Collapse")
    run_history.add(build_probe(400, alert_level=1))
    assert list_statuses(run_history) == [("logit_drift", "in force"), ("collapse", "ended")]
    assert get_verdict(run_history).summary.startswith("Logit drift")


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12), st.sampled_from((1, 2))), max_size=4))
def test_episode_status_never_contradicts_true_duration(faults):
    run_history, last_step = build_history(), 12
    for step in range(last_step + 1):
        levels = [level for start, length, level in faults if start <= step < start + length]
        run_history.add(build_probe(step, alert_level=max(levels, default=0)))
    for index, (start, _, level) in enumerate(faults):
        run_history.add(build_alert(str(index), start, severity=("warning", "critical")[level - 1]))
    for episode in list_episodes(run_history):
        start, length, _ = faults[int(episode.alert.kind)]
        assert episode.status != ("ended" if start + length > last_step else "in force")
    expected_statuses = [("no alert", "recovered"), ("warning",), ("critical",)][run_history.history[-1].alert_level]
    assert get_verdict(run_history).status in expected_statuses


def test_rolled_back_alert_is_noted_and_not_in_force(tmp_path):
    verdict = get_verdict(read_history(save_rolled_back_run(tmp_path)))
    assert (verdict.status, verdict.notes) == ("no alert", ("Rolled back: collapse from step 700.",))


def test_format_1_alert_is_not_taken_as_ended():
    run_history = read_history(STORED_DIRECTORY / "history-1.jsonl")
    run_history.add(build_probe(4, document_losses=()))
    verdict = get_verdict(run_history)
    assert verdict.status == "critical" and verdict.summary.startswith("Non-finite outputs since step 3")
    assert "last healthy" not in verdict.summary and "does not record whether" in verdict.notes[0]
    run_history.add(build_probe(5))
    assert get_verdict(run_history).status == "recovered"


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([build_probe(0), Failure(step=5, message="a"), Failure(step=9, message="b")], "since step 5 failed: b"),
        ([HealthRecord(step=0)], "no probe"),
        ([build_probe(3, math.nan, Stage.UNDETERMINED, math.nan, problem="NaN outputs")], "nothing: NaN outputs"),
    ],
)
def test_unmeasured_run_is_not_reported_as_healthy(entries, expected):
    verdict = get_verdict(build_history(*entries))
    assert verdict.status == "not measured" and expected in verdict.summary
