"""What a release has stored must open, whole, in every later one. Never regenerate the files in stored/."""

import json
import math
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geomcallback import Alert, GeomMonitor, HealthRecord, ProbeRecord, RunHistory, read_history
from geomcallback.history.schema import CODECS, LINE_TYPES
from tests.models import GruLanguageModel, generate_markov_ids
from tests.training import get_steps

STORED = Path(__file__).parent / "stored"
HEADER = read_history(STORED / "history-1.jsonl").header


def is_subset(old, new):
    return all(is_subset(old[key], new[key]) for key in old) if isinstance(old, dict) else old == new


def test_history_version_1_keeps_every_value():
    run_history = read_history(STORED / "history-1.jsonl")
    (alert,) = run_history.alerts
    assert (get_steps(run_history), run_history.failures[0].step) == ([0, 1, 3], 2)
    assert (alert.kind, alert.severity) == ("non_finite", "critical")
    for old, new in zip((STORED / "history-1.jsonl").read_text().splitlines(), run_history.lines, strict=True):
        assert is_subset(json.loads(old) | {"version": 2}, json.loads(new))


def test_history_version_2_is_written_back_unchanged():
    run_history = read_history(STORED / "history-2.jsonl")
    assert sorted(run_history.lines) == sorted((STORED / "history-2.jsonl").read_text().splitlines())
    assert run_history.health_checks and run_history.abandoned[0].alerts[0].kind == "non_finite"


@pytest.mark.parametrize(("version", "steps"), [(1, [0, 1, 3, 4]), (2, [0, 1, 2, 3, 4])])
def test_state_continues_its_curve(tmp_path, version, steps):
    texts = [generate_markov_ids(256, 1), generate_markov_ids(256, 2)]
    monitor = GeomMonitor(GruLanguageModel(), texts, log_dir=tmp_path, context=8, every=1)
    monitor.load_state_dict(json.loads((STORED / f"state-{version}.json").read_text()))
    assert monitor.step(4).corr_dim == pytest.approx(monitor.history[0].corr_dim, rel=1e-3)
    assert (get_steps(read_history(tmp_path)), len(monitor.alerts)) == (steps, 2 - version)


def test_schema_stores_every_field_of_every_record():
    run_history = read_history(STORED / "history-1.jsonl")
    records = (HEADER, run_history.history[0], HealthRecord(step=0), *run_history.alerts, *run_history.failures)
    assert {type(record) for record in records} == set(LINE_TYPES)
    for record in records:
        assert set(CODECS[LINE_TYPES[type(record)]].encode(record)) == {field.name for field in fields(record)}


@given(st.lists(st.floats(), max_size=3), st.text(), st.integers(0, 10**12))
def test_lines_round_trip_as_strict_json(values, text, step):
    run_history = RunHistory(HEADER)
    run_history.add(ProbeRecord(step=step, document_dimensions=tuple(values), samples=((text, text),)))
    run_history.add(Alert(kind="collapse", step=step, since=step, message=text))
    parsed = RunHistory.from_lines("\n".join(run_history.lines).split("\n"), "the lines")
    assert (parsed.lines, parsed.alerts) == (run_history.lines, run_history.alerts)
    assert [x if math.isfinite(x) else None for x in values] == json.loads(parsed.lines[1])["document_dimensions"]


def test_history_saved_by_an_editor_reads_the_same(tmp_path):
    (tmp_path / "copy.jsonl").write_text((STORED / "history-1.jsonl").read_text() + "\n", "utf-8-sig", newline="\r\n")
    assert read_history(tmp_path / "copy.jsonl").lines == read_history(STORED / "history-1.jsonl").lines


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"version": 3, "type": "header"}', "version 3.*upgrade"),
        ('{"version": 3, "type": "new"}', "version 3.*upgrade"),
        ('{"text": "a corpus"}', "line 1 is no record"),
        ("[" * 200_000, "line 1 is no record"),
        ("", "no header line"),
    ],
    ids=["newer", "newer type", "corpus", "nested", "empty"],
)
def test_read_history_names_the_cause_for_a_bad_file(tmp_path, content, cause):
    (tmp_path / "bad.jsonl").write_text(content + "\n")
    with pytest.raises(ValueError, match=cause):
        read_history(tmp_path / "bad.jsonl")


def test_read_history_merges_the_directories_of_a_resumed_run(tmp_path):
    lines = (STORED / "history-1.jsonl").read_text().splitlines()
    for index in range(2, len(lines) + 1):
        (tmp_path / f"version_{index}").mkdir()
        (tmp_path / f"version_{index}/geom-history.jsonl").write_text("\n".join(lines[:index]))
    merged = read_history(tmp_path)
    assert (get_steps(merged), merged.abandoned) == ([0, 1, 3], [])
    (tmp_path / "version_2/geom-history.jsonl").write_text("\n".join(lines).replace(HEADER.curve, "other"))
    with pytest.raises(ValueError, match="holds 2 curves"):
        read_history(tmp_path)


def test_to_dataframe_has_a_row_for_each_probe():
    run_history = read_history(STORED / "history-1.jsonl")
    table = run_history.to_dataframe()
    assert table["step"].tolist() == [0, 1, 3] and table["stage"][0] == "undetermined"
    assert table["corr_dim"][0] == table["geom/corr_dim"][0] == run_history.history[0].corr_dim
    assert RunHistory(HEADER).to_dataframe().empty


def test_reading_detecting_and_reporting_import_no_pytorch(tmp_path):
    program = f"""
import sys, geomcallback
from geomcallback.cli.main import main
assert geomcallback.read_history({str(STORED / "history-1.jsonl")!r}).history
assert geomcallback.detect_stages([0, 1], [4, 4], [100, 90]).stages
assert main(["report", {str(STORED / "history-1.jsonl")!r}, "-o", {str(tmp_path / "report.html")!r}]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
