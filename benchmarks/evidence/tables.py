"""Prints the tables of docs/evidence.md."""

from collections import Counter

import numpy as np

from benchmarks.evidence import scoring
from benchmarks.evidence.phases import compare_stages, find_turns
from benchmarks.evidence.storage import load_runs
from geomcallback import detect_stages
from geomcallback.detection.curve import Curve
from tests.detection.curves import SHAPES, simulate_curve, simulate_late_rise


def print_table(columns, rows):
    print("\n|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|")


def describe_firings(steps, start_step):
    """The first step from `start_step` on, and the number of earlier ones."""
    early_count = sum(step < start_step for step in steps)
    return f"{next((step for step in steps if step >= start_step), 'never')}" + f" (+{early_count} early)" * (
        early_count > 0
    )


def get_reference_step(run, fault):
    if fault == "overfitting":
        return f"best {scoring.find_best_held_out_step(run)}"
    return f"loss up {scoring.find_loss_increase_step(run) or 'never'}" if fault in ("divergence", "regression") else ""


def print_alert_tables(half):
    healthy, faulty = {}, []
    for name, run in load_runs(half).items():
        if run["spec"]["fault"] == "capacity":
            continue
        fault, alerts = scoring.get_fault(run), scoring.replay_run(run)[1]
        if fault:
            faulty.append((name.partition("/")[2], run, fault, alerts))
        elif not run["spec"]["fault"]:
            dense_alerts = scoring.replay_run(run, "dense")[1] if "dense" in run["monitors"] else []
            healthy[name] = (alerts + dense_alerts, scoring.list_olmo_steps(run), scoring.list_held_out_steps(run))
        else:
            print(f"{name}: the fault was not provoked; alerts: {[(alert.kind, alert.step) for alert in alerts]}")
    groups = Counter(name.partition("/")[2].rstrip("0123456789-").partition("-1")[0] for name in healthy)
    print(f"\n## {half}: {len(healthy)} healthy runs: {dict(groups)}")
    false_counts = [sum(bool(firings[index]) for firings in healthy.values()) for index in range(3)]
    print("runs with a false alarm (ours, OLMo-core's rule, held-out rule):", false_counts)
    print({name: [str(alert) for alert in firings[0]] for name, firings in healthy.items() if firings[0]})
    rows, caught_counts = [], np.zeros(3, int)
    for name, run, fault, alerts in faulty:
        start_step = scoring.get_fault_step(run)
        firings = [[alert.step for alert in alerts], scoring.list_olmo_steps(run), scoring.list_held_out_steps(run)]
        caught_counts += [bool(steps) and min(steps) >= start_step for steps in firings]
        ours = ", ".join(f"{alert.step} `{alert.kind}`" + "!" * (alert.severity == "critical") for alert in alerts)
        others = [describe_firings(steps, start_step) for steps in firings[1:]]
        rows.append(
            [name, run["spec"]["steps"], start_step or "", ours or "never", *others, get_reference_step(run, fault)]
        )
    print_table(("run", "steps", "fault at", "our alerts", "OLMo-core's rule", "held-out rule", "reference"), rows)
    print(f"\ncaught with no earlier false alarm, of {len(faulty)}:", caught_counts.tolist())


def print_stage_table(half):
    rows, totals = [], {"dense": [], "default": []}
    for name, run in load_runs(half).items():
        spec = run["spec"]
        if "dense" not in run["monitors"] or spec["fault"]:
            continue
        probes = {monitor: scoring.replay_run(run, monitor)[0] for monitor in totals}
        curve = Curve(run["vocab_size"])
        for probe in probes["dense"]:
            curve.add(probe)
        turns, cells = find_turns(curve.steps, curve.level), []
        # A run's own default protocol is the small one, whose phases differ from the standard protocol's.
        for monitor in totals if spec["dense_protocol"] == "small" else ["dense"]:
            agreements = compare_stages(turns, *zip(*((x.step, x.stage) for x in probes[monitor]), strict=True))
            totals[monitor] += agreements
            cells.append(f"{sum(agreements)} of {len(agreements)}")
        tokens = sum(probe.measures["geom_probe/forward_tokens"] for probe in probes["dense"])
        tokens += sum(check["forward_tokens"] for check in run["monitors"]["dense"]["health_checks"])
        counts = [len(probe.measured_documents) for probe in probes["dense"] if probe.corr_dim == probe.corr_dim]
        model = f"{spec['architecture']} {spec['hidden_size']}, {spec['vocabulary']}, {spec['corpus']}"
        rows.append(
            [name, model, spec["dense_protocol"], len(counts), int(np.median(counts)), f"{tokens / 1e6:.1f}M", *cells]
        )
    columns = (
        "run",
        "model",
        "protocol",
        "dimensions",
        "median documents",
        "forward tokens",
        "agree",
        "agree, ten probes",
    )
    print_table(columns, rows)
    print({monitor: f"{sum(values)} of {len(values)}" for monitor, values in totals.items()})


def print_capacity_runs(half):
    for name, run in load_runs(half).items():
        if run["spec"]["fault"] == "capacity":
            probes, alerts = scoring.replay_run(run, "dense")
            print(f"\n{name}:", [(alert.kind, alert.severity, alert.step) for alert in alerts])
            print(" ".join(f"{probe.step}:{probe.corr_dim:.1f}/{probe.perplexity:.0f}" for probe in probes[::3]))


def print_simulation_table(count):
    rows = []
    for shape in SHAPES:
        false_count = caught_count = 0
        for seed in range(1000, 1000 + count):  # the tests use lower seeds
            document_count = (1, 4)[seed % 2]
            false_count += bool(detect_stages(*simulate_curve(shape, seed, document_count)).alerts)
            *curve, reached_index = simulate_late_rise(shape, seed, document_count)
            alerts = detect_stages(*(column[: reached_index + 6] for column in curve)).alerts
            caught_count += [alert.kind for alert in alerts] == ["capacity_boundary"]
        rows.append([shape, f"{false_count} of {count}", f"{caught_count} of {count}"])
    print_table(("shape", "healthy curves with an alert", "late rises caught within 5 probes"), rows)


def print_tables(simulation_count):
    for half in ("tune", "report", "large"):
        if load_runs(half):
            print_alert_tables(half)
            print_stage_table(half)
            print_capacity_runs(half)
    print_simulation_table(simulation_count)
