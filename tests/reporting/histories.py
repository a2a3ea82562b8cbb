"""Synthetic histories, built from records, so that no test depends on the thresholds of the detector."""

import math
import random
from dataclasses import replace
from pathlib import Path

import numpy as np

from geomcallback.geometry.records import CorrelationIntegral, Excerpt, Recurrence
from geomcallback.history.records import Alert, Header, HealthRecord, MeasurementProtocol, ProbeRecord, Stage
from geomcallback.history.run_history import RunHistory
from geomcallback.history.store import HistoryWriter
from geomcallback.metrics.probe_specs import PROBE_SPECS

PROTOCOL = MeasurementProtocol(documents=4, tokens=1024, context=32, digest="0" * 16, lengths=(1024,) * 4, joined=False)
STORED_DIRECTORY = Path(__file__).parents[1] / "history" / "stored"
TOKENS_PER_STEP = 4096
MARKUP = "<b>x</b><img src=x onerror=alert(1)></script><!-- %{x} &lt; $\\y{$ \"'"
_RADII = np.geomspace(0.3, 7, 32)
_INTEGRAL = CorrelationIntegral(tuple(_RADII.tolist()), tuple(((_RADII / 7) ** 4).tolist()), 0.4, 1.1)


def build_probe(step, corr_dim=6.0, stage=Stage.COMPRESSION, perplexity=50.0, measures=(), **fields):
    values = {"geom/corr_dim": corr_dim, "geom/corr_dim_stderr": 0.02 * corr_dim, "geom/perplexity": perplexity}
    defaults = {
        "corr_dim_stderr": 0.02 * corr_dim,
        "document_dimensions": (corr_dim,) * 4,
        "document_losses": (math.log(perplexity),) * 4,
        "measured_documents": (0, 1, 2, 3),
        "tokens_seen": step * TOKENS_PER_STEP,
        "measures": {tag: value for tag, value in (dict(measures) | values).items() if math.isfinite(value)},
    }
    return ProbeRecord(step=step, corr_dim=corr_dim, stage=stage, perplexity=perplexity, **defaults | fields)


def build_alert(kind="collapse", step=700, since=None, **fields):
    since = step if since is None else since
    defaults = {
        "message": f"Since step {since}, the correlation dimension fell from 6.10 to 2.40. "
        f"The last healthy step was {since - 50}; the last healthy checkpoint is out/checkpoint-500.",
        "last_healthy_step": since - 50,
        "checkpoint": "out/checkpoint-500",
        "action": "Roll back, then lower the learning rate.",
    }
    return Alert(kind=kind, step=step, since=since, **defaults | fields)


def build_history(*entries, curve="curve", protocol=PROTOCOL, log_text=True):
    run_history = RunHistory(Header(curve=curve, protocol=protocol, vocabulary=1000), log_text=log_text)
    for entry in entries:
        run_history.add(entry)
    return run_history


def generate_entries(probe_count=21, interval=50, collapse_step=math.inf, seed=0, excerpt="a few words "):
    """Yield a health check and a probe at each interval, with every metric, an integral and excerpts."""
    generator = random.Random(seed)
    tags = [spec.tag for spec in PROBE_SPECS if spec.group != "geom_generation"]
    recurrences = (Recurrence(Excerpt(5, excerpt * 6, excerpt), Excerpt(90, excerpt * 6, excerpt), 0.4),) * 4
    for index in range(probe_count):
        step, progress = index * interval, index / max(probe_count - 1, 1)
        stage = Stage.LOCAL if progress <= 0.1 else Stage.LONG_RANGE if progress <= 0.3 else Stage.COMPRESSION
        dimension = float(np.interp(progress, (0, 0.1, 0.3, 1), (8, 4.5, 7, 5.5))) + 0.1 * seed
        loss, level = 3 + 4 * math.exp(-6 * progress) + generator.gauss(0, 0.02), 0
        if step >= collapse_step:
            stage, dimension, loss, level = Stage.UNDETERMINED, 2.4, loss + 2, 2
        yield HealthRecord(
            step=step,
            held_out_loss=loss,
            training_loss=loss - 0.1,
            grad_norm=generator.uniform(0.8, 1.2),
            max_attention_logit=20 * math.sqrt(progress) + generator.random(),
            **{name: generator.random() for name in ("predictive_entropy", "attention_entropy", "mean_logit")},
            alert_level=level * (step > collapse_step),
        )
        yield build_probe(
            step,
            dimension + generator.gauss(0, 0.03),
            stage,
            math.exp(loss),
            {tag: generator.random() for tag in tags},
            integral=_INTEGRAL,
            recurrences=recurrences,
            alert_level=level,
            guarded_loss=loss,
        )
        if step == collapse_step:
            yield build_alert(step=step)


def save_history(directory, run_history):
    HistoryWriter(str(directory), run_history).write()
    return str(directory)


def save_run(directory, **options):
    return save_history(directory, build_history(*generate_entries(**options), curve=str(directory)))


def save_rolled_back_run(directory):
    """A run that collapsed at step 700, and was resumed from step 500 into a second directory."""
    collapsed = build_history(*generate_entries(collapse_step=700), curve=str(directory))
    first = save_history(f"{directory}/version_0", collapsed)
    entries = [replace(entry, seconds=1.0) if entry.step > 500 else entry for entry in generate_entries()]
    HistoryWriter(f"{directory}/version_1", build_history(*entries, curve=str(directory)), first).write()
    return str(directory)
