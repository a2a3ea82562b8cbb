import math
import re
import subprocess
import sys

import pytest

from geomcallback import GeomMonitor
from tests.cli.helpers import SIZES, run_command
from tests.models import build_tiny_model, generate_markov_ids


def run_and_list_modules(*arguments):
    script = "import sys; from geomcallback.cli.main import main; assert not main(); print(sorted(sys.modules))"
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_help_imports_no_numerical_library():
    output = run_and_list_modules("watch", "--help")
    assert "--fail-on-alert" in output and not re.search("'(torch|numpy|transformers)'", output)


def test_report_imports_no_pytorch(trained, tmp_path):
    output = run_and_list_modules("report", trained.directory, "-o", tmp_path / "report.html")
    assert "'jinja2'" in output and "'torch'" not in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["measure"], "Missing argument"),
        (["measure", "MODEL", "--tokens=many"], "Invalid value for '--tokens'"),
        (["measure", "MODEL", "--stride=0"], "stride must be"),
        (["measure", "MODEL", "absent.txt"], "no such file or directory: absent.txt"),
        (["measure", "./absent\x1b[2J"], r"absent\x1b[2J is not a model's directory"),
        (["measure", "MODEL", "WEIGHTS"], "binary"),
        (["measure", "MODEL", "--forward=absent:call"], "--forward must be an importable"),
        (["sweep", "MODEL"], "found no checkpoints"),
        (["sweep", "RUN", "--loader=os.path:exists", *SIZES], "must return a torch.nn.Module, got bool"),
        (["sweep", "RUN", "--alert=collapse"], "expected KIND=off or KIND=THRESHOLD"),
        (["watch", "memory://bucket/run"], "must be a local or mounted directory"),
        (["watch", "WEIGHTS"], "is a file"),
        (["watch", "RUN", "--poll=0"], "Invalid value for '--poll'"),
        (["watch", "./absent", "--alert=unknown=off"], "unknown"),
        (["watch", "./absent", "--report-to=unknown"], "unknown"),
        (["report", "MODEL"], "geom-history.jsonl"),
    ],
)
def test_error_is_one_line(trained, capsys, arguments, cause):
    model = trained.checkpoint(2)
    paths = {"MODEL": model, "WEIGHTS": model / "model.safetensors", "RUN": trained.directory}
    assert run_command(*(paths.get(argument, argument) for argument in arguments)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_report_overlays_runs_and_escapes_text(trained, tmp_path):
    class MarkupTokenizer:
        def encode(self, text):
            return [3]

        def decode(self, ids):
            return "<script>alert(1)</script> $\\broken{$"

    model, directory = build_tiny_model(), tmp_path / "<b>$\\x{$"
    texts = {"$\\x{$": [generate_markov_ids(256)]}
    monitor = GeomMonitor(model, texts, MarkupTokenizer(), directory, context=8, generate=64, every=1, log_text=True)
    monitor.step(0)
    model.lm_head.weight.data.fill_(math.nan)
    monitor.step(1)
    monitor.close()
    assert run_command("report", trained.directory, "-o", tmp_path / "one.html") == 0
    assert run_command("report", trained.directory, directory, "-o", tmp_path / "two.html") == 0
    one, two = ((tmp_path / name).read_text() for name in ("one.html", "two.html"))
    assert "protocols differ" in two and "protocols differ" not in one
    assert 'class="verdict" data-status="critical"' in one and "Non-finite outputs since step 1" in two
    assert "&lt;script&gt;" in two and "<script>alert" not in two and "<b>$\\x" not in two
