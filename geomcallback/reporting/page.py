"""`geomcallback report`: one HTML page that holds its data, its scripts and the plotting library."""

import base64
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.colors import qualitative
from plotly.offline import get_plotlyjs

from geomcallback.history.files import StoredFile
from geomcallback.history.records import Stage
from geomcallback.history.run_history import RunHistory
from geomcallback.reporting.charts import arrange_charts
from geomcallback.reporting.episodes import Episode, list_episodes
from geomcallback.reporting.runs import Run, read_runs
from geomcallback.reporting.series import INTERRUPTED_STAGE, build_series
from geomcallback.reporting.verdict import (
    STAGE_MEANINGS,
    STATUS_ORDER,
    Verdict,
    build_verdict,
    format_stage,
)

_STAGE_COLORS = {
    Stage.LOCAL: "#93c5fd",
    Stage.LONG_RANGE: "#c4b5fd",
    Stage.COMPRESSION: "#86efac",
    Stage.CAPACITY_BOUNDARY: "#fdba74",
    Stage.UNDETERMINED: "#e5e7eb",
}
_STAGE_LEGEND = {
    **{format_stage(stage): (color, STAGE_MEANINGS[stage]) for stage, color in _STAGE_COLORS.items()},
    INTERRUPTED_STAGE: ("#fca5a5", "a critical fault has disrupted the curve"),
}
_SCRIPT_NAMES = ("traces.js", "controls.js")


@dataclass(frozen=True)
class _RunView:
    name: str
    color: str
    run_history: RunHistory
    episodes: list[Episode]
    verdict: Verdict


def write_report(runs: Sequence[str], output_path: str) -> None:
    """Write the report on `runs`, as one HTML file that needs no network.

    Args:
        runs: Log directories, directories above them or history files, as paths or fsspec URLs.
        output_path: The path or URL of the page. An existing HTML file is replaced.

    Raises:
        ValueError: A run does not exist or has no records, there are more than 24 curves, or `output_path` exists
            and is not an HTML file.
    """
    output = StoredFile(os.fspath(output_path))
    if output.exists() and (output.get_size() is None or not output.path.lower().endswith((".html", ".htm"))):
        raise ValueError(f"output_path must be a new file or an HTML file, got the existing {output.url}")
    output.replace(_render_page(read_runs(runs)).encode("utf-8", "replace"))


def _render_page(runs: Sequence[Run]) -> str:
    views = []
    for run, color in zip(runs, qualitative.Dark24, strict=False):
        episodes = list_episodes(run.run_history)
        views.append(_RunView(run.name, color, run.run_history, episodes, build_verdict(run.run_history, episodes)))
    series = [build_series(view.run_history, view.episodes) for view in views]
    tables = [table for run_series in series for table in run_series["tables"]]
    primary_charts, sections = arrange_charts({tag for table in tables for tag in table["columns"]})
    protocols = [run.run_history.header.protocol for run in runs]
    assets = files(__package__) / "assets"
    scripts = [get_plotlyjs(), *((assets / name).read_text("utf-8") for name in _SCRIPT_NAMES)]
    loader = PackageLoader(__package__, "assets")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["with_commas"] = "{:,}".format
    return environment.get_template("report.html").render(
        runs=views,
        runs_by_status=sorted(views, key=lambda view: STATUS_ORDER.index(view.verdict.status)),
        are_comparable=all(protocol.matches(protocols[0]) for protocol in protocols),
        has_partial_probes=any(table["partial_rows"] for table in tables),
        primary_charts=primary_charts,
        sections=sections,
        stage_legend=_STAGE_LEGEND,
        data={
            "runs": [{"name": v.name, "color": v.color, **s} for v, s in zip(views, series, strict=True)],
            "stage_colors": {name: color for name, (color, _) in _STAGE_LEGEND.items()},
        },
        scripts=scripts,
        script_hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )
