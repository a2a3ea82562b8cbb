"""Stores the records of the runs, which the tests replay through the current rules."""

import json
import lzma
from dataclasses import asdict
from functools import cache
from pathlib import Path

from geomcallback import HealthRecord, ProbeRecord

RUNS_DIRECTORY = Path(__file__).parents[2] / "tests/detection/runs"
_PROBE_FIELDS = (
    "step", "corr_dim", "perplexity", "repetition_accuracy", "document_dimensions", "measured_documents", "strides",
    "training_loss", "seconds",
)  # fmt: skip
_TAGS = (
    "geom/perplexity", "geom_companions/recurrence_radius", "geom_companions/degenerate_share",
    "geom_probe/forward_tokens",
)  # fmt: skip


def encode_monitor(monitor):
    probes = [
        {name: getattr(probe, name) for name in _PROBE_FIELDS}
        | {"measures": {tag: probe.measures[tag] for tag in _TAGS if tag in probe.measures}}
        for probe in monitor.history
    ]
    health_checks = [asdict(check) for check in monitor.health_checks]
    return {"probes": probes, "health_checks": health_checks, "failures": [asdict(x) for x in monitor.failures]}


def decode_records(run, monitor_name="default"):
    """Return a monitor's health checks and probes, in the order of measurement."""
    stored = run["monitors"][monitor_name]
    records = [HealthRecord(**check) for check in stored["health_checks"]]
    return sorted(records + [ProbeRecord(**probe) for probe in stored["probes"]], key=lambda record: record.step)


@cache
def load_runs(half):
    path = RUNS_DIRECTORY / f"{half}.json.xz"
    return json.loads(lzma.decompress(path.read_bytes())) if path.exists() else {}


def store_run(run):
    """Add `run` to the file of its half, with numbers rounded to five digits."""
    spec = run["spec"]
    runs = load_runs(spec["half"])
    runs[spec["name"]] = json.loads(json.dumps(run), parse_float=lambda text: float(f"{float(text):.5g}"))
    content = json.dumps(dict(sorted(runs.items())), separators=(",", ":")).encode()
    (RUNS_DIRECTORY / f"{spec['half']}.json.xz").write_bytes(lzma.compress(content, preset=1))
