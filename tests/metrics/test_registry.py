import json
import statistics
import subprocess
import sys

import pytest

from geomcallback import GeomMonitor, measure
from geomcallback.cli.main import main
from geomcallback.metrics.registry import METRIC_SPECS, find_spec
from geomcallback.metrics.spec import MetricSpec
from tests.models import build_small_tokenizer, build_tiny_model, generate_markov_ids

TEXTS = [generate_markov_ids(256, seed) for seed in range(2)]
PEAK_SURPRISAL = MetricSpec(
    name="peak_surprisal",
    meaning="The largest surprisal of any token.",
    healthy="Falls at first, then levels off.",
    compute=lambda trajectory: trajectory.features.surprisal[:-1].max().item(),
    reduce=max,
)


@pytest.fixture
def registered():
    METRIC_SPECS.append(PEAK_SURPRISAL)
    yield
    METRIC_SPECS.remove(PEAK_SURPRISAL)


def test_registry_imports_no_pytorch():
    program = "import sys, geomcallback.metrics.registry; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("set_name", ["", "news", "web/en"])
def test_find_spec_inverts_format_tag(set_name):
    for spec in METRIC_SPECS:
        assert find_spec(spec.format_tag(set_name)) is (spec if spec.is_per_set or not set_name else None)
    assert find_spec("geom/unknown") is None


def test_new_metric_reaches_measure(registered):
    result = measure(build_tiny_model(), TEXTS, context=8)
    expected = [document.surprisal.max() for document in result.documents]
    assert [document.metrics["peak_surprisal"] for document in result.documents] == expected
    assert result.metrics["peak_surprisal"] == max(expected) > statistics.mean(expected)


def test_new_metric_reaches_json(registered, tmp_path, capsys):
    build_tiny_model().save_pretrained(tmp_path)
    build_small_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": TEXTS[0]}))
    assert main(["measure", str(tmp_path), str(tmp_path / "ids.jsonl"), "--context=8", "--json"]) == 0
    expected = measure(build_tiny_model(), TEXTS[:1], context=8).metrics
    assert json.loads(capsys.readouterr().out)["metrics"] == pytest.approx(expected) and expected


def test_new_metric_reaches_scalars_and_report(registered, tmp_path):
    monitor = GeomMonitor(build_tiny_model(), {"a": TEXTS[:1], "b": TEXTS[1:]}, log_dir=tmp_path, context=8, every=1)
    scalars = monitor.step(1).scalars
    monitor.close()
    assert scalars["geom/peak_surprisal"] == max(scalars["geom/a/peak_surprisal"], scalars["geom/b/peak_surprisal"])
    assert all(find_spec(tag) for tag in scalars)
    assert main(["report", str(tmp_path), "--output", str(tmp_path / "report.html")]) == 0
    assert PEAK_SURPRISAL.meaning in (tmp_path / "report.html").read_text()
