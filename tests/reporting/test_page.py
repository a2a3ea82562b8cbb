import json
import math
import os
import re
import subprocess
import sys
from dataclasses import replace
from html import unescape

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geomcallback.history.records import Failure, HealthRecord
from geomcallback.history.store import HistoryWriter
from geomcallback.metrics.registry import METRIC_SPECS, find_spec
from geomcallback.metrics.spec import MetricSpec
from geomcallback.reporting.charts import arrange_charts
from geomcallback.reporting.page import write_report
from geomcallback.reporting.runs import MAX_RUN_COUNT, read_runs, shorten_paths
from geomcallback.reporting.series import build_series
from tests.reporting.histories import (
    PROTOCOL,
    STORED_DIRECTORY,
    TOKENS_PER_STEP,
    build_history,
    build_probe,
    generate_entries,
    save_history,
    save_rolled_back_run,
    save_run,
)
from tests.training import EVERY_2, TrainingRun, corrupt_head_at_step


@pytest.fixture
def render(tmp_path):
    """Return a function that gives the markup of a report without its scripts, and its data."""

    def render_runs(*runs):
        write_report(runs, tmp_path / "report.html")
        markup, _, scripts = (
            (tmp_path / "report.html").read_text().partition('<script type="application/json" id="data">')
        )
        return markup, json.loads(scripts.partition("</script>")[0])

    return render_runs


def test_report_of_real_run_names_fault_and_checkpoint(tmp_path, render):
    options = {"steps": 8, "save_every": 2, "after_update": corrupt_head_at_step(5, math.nan)}
    run = TrainingRun("loop", tmp_path / "run", EVERY_2, **options).run_training()
    markup, data = render(run.directory)
    verdict = re.search("<article.*?</article>", markup, re.DOTALL)[0]
    alert = run.callback.alerts[-1]
    assert f"Non-finite outputs since step {alert.since}" in verdict and "undetermined" not in verdict
    assert str(run.checkpoint(4)) in verdict and alert.action in unescape(verdict)
    probes = data["runs"][0]["tables"][0]
    assert probes["x"]["steps"] == [probe.step for probe in run.callback.history]
    assert probes["columns"]["geom/corr_dim"][0] == pytest.approx(run.callback.history[0].corr_dim, rel=1e-4)
    assert probes["columns"]["geom/corr_dim"][-1] is None and probes["gaps"]


def test_every_chart_has_its_spec_and_minor_ones_are_folded(tmp_path, render):
    markup, _ = render(save_run(tmp_path / "run"))
    charts = re.findall(r'data-tag="(.*?)".*?<figcaption>(.*?)</figcaption>', markup, re.DOTALL)
    assert len(charts) > 20
    for tag, caption in charts:
        assert find_spec(tag).meaning in unescape(caption) and find_spec(tag).healthy in unescape(caption)
    unfolded_tags = re.findall(r'data-tag="(.*?)"', markup.partition("<details")[0])
    assert unfolded_tags[:2] == ["geom/corr_dim", "geom_health/training_loss"] and len(unfolded_tags) <= 8


def test_arrange_charts_follows_registry(monkeypatch):
    spec = MetricSpec(name="new", meaning="A new metric.", healthy="Falls.", is_primary=True)
    monkeypatch.setattr("geomcallback.metrics.registry.METRIC_SPECS", [*METRIC_SPECS, spec])
    primary, sections = arrange_charts({"geom/new", "geom/a/b/new", "geom_other/unknown", "geom/lone_stderr"})
    assert [(chart.tag, chart.healthy) for chart in primary[1:]] == [("geom/new", "Falls.")]
    assert {title: [chart.tag for chart in charts] for title, charts in sections.items()} == {
        "Other measures": ["geom/lone_stderr"],
        "geom_other": ["geom_other/unknown"],
        "Set \u201ca/b\u201d": ["geom/a/b/new"],
    }


def test_series_converts_steps_to_tokens():
    probes = [build_probe(10, tokens_seen=1000), build_probe(20, tokens_seen=3000)]
    run_history = build_history(*probes, *(HealthRecord(step=step, grad_norm=1) for step in (5, 15, 30)))
    assert [table["x"]["tokens"] for table in build_series(run_history, [])["tables"]] == [
        [1000, 3000],
        [500, 2000, 5000],
    ]


def test_series_marks_partial_probes_and_takes_training_loss_from_probes():
    probes = [
        build_probe(0, math.nan, measured_documents=()),
        build_probe(1, measured_documents=(0,), training_loss=3.0),
        build_probe(2, math.nan, problem="no fit", training_loss=2.0),
    ]
    (table,) = build_series(build_history(*probes), [])["tables"]
    assert (table["partial_rows"], table["gaps"]) == ({1: "1 of 4 documents"}, [2])
    assert table["columns"]["geom_health/training_loss"] == [None, 3.0, 2.0]
    assert table["x"]["tokens"] == [0, TOKENS_PER_STEP, 2 * TOKENS_PER_STEP]


@pytest.mark.parametrize(("version", "has_tokens"), [(1, False), (2, True)])
def test_report_reads_every_stored_format(render, version, has_tokens):
    markup, data = render(STORED_DIRECTORY / f"history-{version}.jsonl")
    assert "non-finite outputs" in markup and bool(data["runs"][0]["tables"][0]["x"]["tokens"]) == has_tokens


def test_report_shows_run_whose_probes_all_failed(tmp_path, render):
    markup, _ = render(save_history(tmp_path / "run", build_history(Failure(step=0, message="out of memory"))))
    assert "Every probe since step 0 failed: out of memory" in markup


def test_run_resumed_many_times_is_one_curve(tmp_path):
    entries, directories = list(generate_entries(31)), [None]
    for attempt in range(30):  # each one loses its last step
        kept, lost = entries[: 2 * attempt + 2], entries[2 * attempt + 2 : 2 * attempt + 4]
        run_history = build_history(*kept, *(replace(entry, seconds=attempt + 1.0) for entry in lost))
        directories.append(str(tmp_path / f"version_{attempt}"))
        HistoryWriter(directories[-1], run_history, directories[-2]).write()
        os.utime(f"{directories[-1]}/geom-history.jsonl", (attempt, attempt))
    for urls in ([tmp_path], sorted(directories[1:]), [directories[3], tmp_path, tmp_path]):
        (run,) = read_runs(urls)
        assert [probe.step for probe in run.run_history.history] == list(range(0, 1501, 50))


def test_forks_of_one_checkpoint_are_separate_runs(tmp_path):
    forks = [build_history(build_probe(0), build_probe(10, dimension)) for dimension in (5.0, 6.0)]
    runs = read_runs([save_history(tmp_path / name, fork) for name, fork in zip("ab", forks, strict=True)])
    assert [(run.name, run.run_history.history[-1].corr_dim) for run in runs] == [("a", 5.0), ("b", 6.0)]


def test_rolled_back_alert_is_listed(tmp_path, render):
    markup, data = render(save_rolled_back_run(tmp_path / "run"))
    assert re.search('<table id="alerts">.*>collapse .*>rolled back<', markup, re.DOTALL) and len(data["runs"]) == 1


def test_verdicts_put_worst_run_first_and_note_other_protocols(tmp_path, render):
    runs = [save_run(tmp_path / "a"), save_run(tmp_path / "b", collapse_step=700)]
    markup, _ = render(*runs)
    assert re.findall('class="verdict" data-status="(.*?)"', markup) == ["critical", "no alert"]
    other = save_history(tmp_path / "c", build_history(build_probe(0), protocol=replace(PROTOCOL, context=8)))
    assert "protocols differ" not in markup and "protocols differ" in render(*runs, other)[0]


@pytest.mark.parametrize("log_text", [False, True])
def test_report_quotes_text_only_if_run_logged_it(tmp_path, render, log_text):
    run_history = build_history(*generate_entries(excerpt="private "), log_text=log_text)
    markup, data = render(save_history(tmp_path / "run", run_history))
    assert ("private" in markup + json.dumps(data)) == ("Closest recurrences" in markup) == log_text


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["/home/user/out/geom"], ["out"]),
        (["/home/user/out/geom", "/home/user/out/geom-sweep"], ["out", "out/geom-sweep"]),
        (["/r/a/logs/version_0", "/r/b/logs/version_0"], ["a", "b"]),
        (["/r/a/geom", "/r/a"], ["1: a", "2: a"]),
        (["https://user:secret@host/a/geom-history.jsonl?key=secret", "/b"], ["host/a", "b"]),
    ],
)
def test_shorten_paths_keeps_what_differs(paths, expected):
    assert shorten_paths(paths) == expected


@given(st.lists(st.lists(st.sampled_from(("a", "b", "geom")), min_size=1).map("/".join), min_size=1, max_size=4))
def test_shorten_paths_gives_distinct_names(paths):
    assert len(set(filter(None, shorten_paths(paths)))) == len(paths)


def test_write_report_reads_and_writes_urls(tmp_path):
    root = f"memory://{tmp_path.name}"
    write_report([save_run(f"{root}/run")], f"{root}/pages/report.html")
    with fsspec.open(f"{root}/pages/report.html") as file:
        assert b"compression stage" in file.read()


def test_write_report_refuses_too_many_runs(tmp_path, render):
    runs = [save_run(tmp_path / f"run-{index}", probe_count=1) for index in range(MAX_RUN_COUNT + 1)]
    assert len({run["color"] for run in render(*runs[:-1])[1]["runs"]}) == MAX_RUN_COUNT >= 20
    with pytest.raises(ValueError, match=f"at most {MAX_RUN_COUNT} runs, got {MAX_RUN_COUNT + 1}"):
        render(*runs)


def test_write_report_refuses_bad_paths(tmp_path, render):
    run = save_run(tmp_path / "run")
    (tmp_path / "directory.html").mkdir()
    for output_path in (f"{run}/geom-history.jsonl", tmp_path / "directory.html"):
        with pytest.raises(ValueError, match="output_path must be a new file or an HTML file"):
            write_report([run], output_path)
    for runs, cause in (
        ([], "at least one"),
        ([tmp_path / "absent"], "no such"),
        ([tmp_path / "directory.html"], "holds no"),
    ):
        with pytest.raises(ValueError, match=cause):
            render(*runs)


@pytest.mark.parametrize(("module", "forbidden"), [("reporting.page", "torch"), ("sinks.tensorboard", "plotly")])
def test_module_avoids_import(module, forbidden):
    program = f"import sys, geomcallback.{module}; assert {forbidden!r} not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
