"""Times `geomcallback report` on twenty runs of 1,000 probes and 1,000 health checks, and the page in Chromium.

python -m benchmarks.report
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import measure_seconds, record
from geomcallback.reporting.runs import read_runs
from tests.reporting.browser import VIEWPORT, launch_chromium, wait_for_charts
from tests.reporting.histories import save_run

RUN_COUNT, PROBE_COUNT = 20, 1000


def benchmark_report(directory):
    for seed in range(RUN_COUNT):
        collapse = {"collapse_step": 2000 * seed + 4000} if seed % 4 == 0 else {}
        save_run(directory / f"runs/run-{seed}", probe_count=PROBE_COUNT, seed=seed, **collapse)
    output_path = directory / "report.html"
    command = [sys.executable, "-m", "geomcallback", "report", directory / "runs", "-o", output_path]
    command_seconds, _ = measure_seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
    read_seconds, _ = measure_seconds(lambda: read_runs([str(directory / "runs")]))
    with launch_chromium() as browser:
        page = browser.new_page(viewport=VIEWPORT)
        open_seconds, _ = measure_seconds(lambda: (page.goto(output_path.as_uri()), wait_for_charts(page)))
        redraw_seconds, _ = measure_seconds(lambda: (page.get_by_label("Logarithmic").check(), wait_for_charts(page)))
    record(
        "report",
        f"{RUN_COUNT} runs of {PROBE_COUNT} probes",
        command_seconds=command_seconds,
        read_seconds=read_seconds,
        open_seconds=open_seconds,
        redraw_seconds=redraw_seconds,
        history_mib=sum(path.stat().st_size for path in directory.rglob("*.jsonl")) / 2**20,
        page_mib=output_path.stat().st_size / 2**20,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_report(Path(temporary_directory))
