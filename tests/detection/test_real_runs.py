"""The stored records of real training runs, replayed through the current rules."""

import pytest

from benchmarks.evidence import scoring
from benchmarks.evidence.storage import load_runs

RUNS = load_runs("tune") | load_runs("report")
FIRST_KINDS = {
    "nan": {"non_finite"},
    "spike": {"loss_spike"},
    "divergence": {"attention_logit_growth"},
    "overfitting": {"overfitting"},
    "regression": {"regression"},
    "causality_leak": {"causality_leak"},
    "logit_drift": {"logit_drift", "regression", "loss_spike"},  # its cause also raises the loss
}
KNOWN_MISSES = {"tune/long-3", "report/pythia-1", "report/overfitting-2", "report/regression-4"}


def mark_known_misses(names):
    miss = pytest.mark.xfail(strict=True, reason="docs/evidence.md reports this run")
    return [pytest.param(name, marks=miss if name in KNOWN_MISSES else ()) for name in names]


@pytest.mark.parametrize(
    "name",
    mark_known_misses(name for name, run in RUNS.items() if not (run["spec"]["fault"] or scoring.get_fault(run))),
)
def test_healthy_run_gets_no_alert_and_no_return_to_undetermined(name):
    for monitor_name in RUNS[name]["monitors"]:
        probes, alerts = scoring.replay_run(RUNS[name], monitor_name)
        is_undetermined = [probe.stage == "undetermined" for probe in probes]
        assert alerts == [] and is_undetermined == sorted(is_undetermined, reverse=True)


@pytest.mark.parametrize(
    "name",
    mark_known_misses(name for name, run in RUNS.items() if scoring.get_fault(run) in FIRST_KINDS),
)
def test_faulty_run_gets_its_alert_in_time(name):
    run, fault = RUNS[name], scoring.get_fault(RUNS[name])
    first, *_ = alerts = scoring.replay_run(run)[1]
    assert len({alert.since for alert in alerts}) <= 2
    assert first.kind in FIRST_KINDS[fault] and first.step >= run["spec"]["event_step"]
    if fault in ("nan", "spike"):
        assert first.step <= 1 + next(x for x in scoring.list_olmo_steps(run) if x >= run["spec"]["event_step"])
    if fault == "overfitting":
        assert first.step <= 2 * scoring.find_best_held_out_step(run)


def test_dimension_that_keeps_falling_is_one_collapse():
    alerts = scoring.replay_run(RUNS["report/capacity-1"], "dense")[1]
    assert [alert.kind for alert in alerts] == ["attention_logit_growth", "collapse"]


def test_dimension_that_fluctuates_while_the_loss_improves_is_no_collapse():
    alerts = scoring.replay_run(RUNS["tune/capacity-2"], "dense")[1]
    assert [alert.kind for alert in alerts] == ["attention_logit_growth"]


@pytest.mark.parametrize("name", ["tune/capacity-1", "report/capacity-3"])
def test_dimension_that_returns_to_a_recent_level_is_no_capacity_boundary(name):
    assert "capacity_boundary" not in [alert.kind for alert in scoring.replay_run(RUNS[name], "dense")[1]]
