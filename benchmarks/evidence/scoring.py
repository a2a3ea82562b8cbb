"""Replays a stored run through the current rules, and computes the rules that ours are compared with."""

import numpy as np

from benchmarks.evidence.storage import decode_records, load_runs
from geomcallback import ProbeRecord
from geomcallback.detection.detector import Detector
from geomcallback.detection.rules import build_rules

OLMO_WINDOW, OLMO_SIGMAS = 128, 6
LOSS_MARGIN = 0.1  # nats above the best


def replay_run(run, monitor_name="default"):
    """Return the labelled probes and the alerts. They equal the live ones, which follow from the records alone."""
    detector = Detector(build_rules(None), run["vocab_size"], None, run["spec"]["measures_builtin_text"])
    probes, alerts = [], []
    for record in decode_records(run, monitor_name):
        is_probe = isinstance(record, ProbeRecord)
        record, new_alerts = detector.observe_probe(record) if is_probe else detector.observe_health(record)
        probes += [record] * is_probe
        alerts += new_alerts
    return probes, alerts


def list_outlier_steps(values):
    """OLMo-core's rule: six standard deviations above the mean of the 128 steps before. NaN counts too."""
    values = np.array(values)
    if len(values) <= OLMO_WINDOW:
        return (np.flatnonzero(np.isnan(values)) + 1).tolist()
    windows = np.lib.stride_tricks.sliding_window_view(values[:-1], OLMO_WINDOW)
    limits = np.concatenate([np.full(OLMO_WINDOW, np.inf), windows.mean(1) + OLMO_SIGMAS * windows.std(1)])
    return (np.flatnonzero((values > limits) | np.isnan(values)) + 1).tolist()


def list_olmo_steps(run):
    return sorted({*list_outlier_steps(run["losses"]), *list_outlier_steps(run["grad_norms"])})


def get_held_out_losses(run):
    checks = [check for check in run["monitors"]["default"]["health_checks"] if check["is_scheduled"]]
    return np.array([check["step"] for check in checks]), np.array([check["held_out_loss"] for check in checks])


def list_held_out_steps(run):
    """A rule on the held-out loss of the scheduled health checks: 0.1 above its best so far, or NaN."""
    steps, losses = get_held_out_losses(run)
    return steps[~(losses <= np.fmin.accumulate(losses) + LOSS_MARGIN)].tolist()


def find_best_held_out_step(run):
    """The step of the lowest held-out loss, as a mean of three checks."""
    steps, losses = get_held_out_losses(run)
    return int(steps[1 + np.convolve(losses, np.ones(3), "valid").argmin()])


def find_loss_increase_step(run):
    """The step at which the training loss, as a mean of 100 steps, is first 0.1 above its best. None if never."""
    means = np.convolve(run["losses"], np.ones(100) / 100, "valid")
    indices = np.flatnonzero(means > np.minimum.accumulate(means) + LOSS_MARGIN)
    return int(indices[0]) + 100 if len(indices) else None


def get_final_loss(run):
    return float(np.mean(run["losses"][-100:]))


def get_fault_step(run):
    """The step at which the fault was introduced. A divergence begins when a logit passes 100."""
    if get_fault(run) != "divergence":
        return run["spec"]["event_step"]
    return next(x["step"] for x in run["monitors"]["default"]["health_checks"] if x["max_attention_logit"] > 100)


def get_fault(run):
    """Return the kind of fault that really occurred, or None. No alert is consulted."""
    spec, checks = run["spec"], run["monitors"]["default"]["health_checks"]
    logits = [check["max_attention_logit"] for check in checks]
    if twin := load_runs(spec["half"]).get(spec["twin"] or spec["name"] + "-twin"):
        keeps_growing = np.mean(logits[-3:]) > max(
            100, 2 * np.interp(spec["steps"] / 4, [x["step"] for x in checks], logits)
        )
        return "divergence" if keeps_growing and get_final_loss(run) > get_final_loss(twin) else None
    held_out_means = np.convolve(get_held_out_losses(run)[1], np.ones(3) / 3, "valid")
    if spec["vocabulary"] == "own" and held_out_means[-1] > checks[0]["held_out_loss"] + LOSS_MARGIN:
        return "regression"  # the fine-tune left a pretrained model worse on its own corpus
    if spec["fault"] == "overfitting" and held_out_means[-1] < held_out_means.min() + 0.03:
        return None  # the held-out loss never got worse
    if spec["fault"] == "logit_drift" and max(abs(check["mean_logit"]) for check in checks) < 64:
        return None
    if spec["fault"] == "causality_leak" and spec["event"] == "finite_mask" and get_final_loss(run) > 1:
        return None  # the model did not learn to defeat the mask
    return spec["fault"]
