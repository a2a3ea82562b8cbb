"""Draws the figures of docs/reading.md from stored runs: python -m benchmarks.evidence.figures HEALTHY FAILING"""

import sys
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.evidence import scoring
from benchmarks.evidence.storage import load_runs

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
STAGE_COLORS = {"undetermined": "#f3f4f6", "local": "#dbeafe", "long_range": "#fef3c7", "compression": "#dcfce7"}


def build_figure(*titles):
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    panels = figure.subplots(1, len(titles), sharex=True)
    for panel, title in zip(panels, titles, strict=True):
        panel.set(title=title, xlabel="step")
    return figure, panels


def draw_healthy_run(run):
    probes = [probe for probe in scoring.replay_run(run, "dense")[0] if probe.step >= 10]
    figure, (dimension, perplexity) = build_figure("Correlation dimension", "Perplexity")
    steps = [probe.step for probe in probes]
    dimension.semilogx(steps, [probe.corr_dim for probe in probes], ".-")
    perplexity.loglog(steps, [probe.perplexity for probe in probes], ".-")
    dimension.margins(y=0.15)
    start = steps[0]
    for stage, group in groupby(probes, lambda probe: probe.stage):
        end = list(group)[-1].step
        dimension.axvspan(start, end, color=STAGE_COLORS[stage], linewidth=0)
        if stage != "undetermined":
            position = {"transform": dimension.get_xaxis_transform(), "ha": "center", "va": "top"}
            dimension.text((start * end) ** 0.5, 0.97, stage, **position)
        start = end
    figure.savefig(DOCS_DIRECTORY / "healthy-run.png", dpi=100)


def draw_failing_run(run):
    checks = [check for check in run["monitors"]["default"]["health_checks"] if check["is_scheduled"]][1:]
    figure, (logit, loss) = build_figure("Largest attention logit", "Training loss")
    steps = [check["step"] for check in checks]
    logit.semilogy(steps, [check["max_attention_logit"] for check in checks], ".-")
    loss.plot(steps[2:], [check["training_loss"] for check in checks[2:]], ".-")
    events = {
        "warning": scoring.replay_run(run)[1][0].step,
        "loss 0.1 above its best": scoring.find_loss_increase_step(run),
    }
    for panel in (logit, loss):
        for (label, step), color in zip(events.items(), ("#b45309", "#b91c1c"), strict=True):
            panel.axvline(step, color=color, linestyle="--")
            position = {"transform": panel.get_xaxis_transform(), "ha": "right", "va": "top", "rotation": 90}
            panel.text(step, 0.98, label, color=color, **position)
    figure.savefig(DOCS_DIRECTORY / "failing-run.png", dpi=100)


if __name__ == "__main__":
    healthy, failing = (load_runs(name.partition("/")[0])[name] for name in sys.argv[1:])
    draw_healthy_run(healthy)
    draw_failing_run(failing)
