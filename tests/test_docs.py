"""The documentation's code runs as written."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from geomcallback.cli.main import main
from geomcallback.data.documents import BUILTIN_TEXT_DIRECTORY
from tests.training import read_scalars

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SEPARATELY_TESTED = ("callback.md", "development.md", "tutorial.md")


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(next(BUILTIN_TEXT_DIRECTORY.glob("2-*")), "essay.txt")
    return tmp_path


def test_readme_code_and_commands_run(directory, capsys):
    names = {}
    for code in find_code_blocks(PAGES[0], "python"):
        exec(code, names)
    assert [step for step, _ in read_scalars(directory)["geom/corr_dim"]] == [0, 1, 2]
    commands = [
        line
        for text in find_code_blocks(PAGES[0], "sh")
        for line in text.splitlines()
        if line.startswith("geomcallback")
    ]
    assert [main(shlex.split(command, comments=True)[1:]) for command in commands] == [0, 0, 0]
    assert (directory / "geom-report.html").stat().st_size > 10_000


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if find_code_blocks(page, "python") and page.name not in SEPARATELY_TESTED]
)
def test_page_code_runs_and_prints(page, directory, capsys):
    for code in find_code_blocks(page, "python"):
        exec(code, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower().replace("`", ""), anchor


@pytest.mark.parametrize("example", ["huggingface_trainer", "lightning_trainer", "plain_loop"])
def test_demo_logs_its_curves(example, tmp_path):
    command = [sys.executable, ROOT / f"examples/{example}.py", "--steps=2", f"--output={tmp_path}"]
    assert f"tensorboard --logdir {tmp_path}" in subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    assert [len(read_scalars(tmp_path)[f"geom/{name}"]) for name in ("corr_dim", "perplexity")] == [3, 3]


@pytest.mark.slow
def test_quantized_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["quantized.py"])
    runpy.run_path(str(ROOT / "examples/quantized.py"))
    assert "NF4: " in capsys.readouterr().out


def test_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/generate_reference.py"))
    assert script["PATH"].read_text() == script["build_reference"](), "run scripts/generate_reference.py"


def check_tutorial(python, directory):
    """Run the tutorial with this interpreter, and check what its text promises."""
    (code,) = find_code_blocks(ROOT / "docs/tutorial.md", "python")
    (directory / "train.py").write_text(code)
    environment = {
        name: value for name, value in os.environ.items() if python == sys.executable or name != "PYTHONPATH"
    }
    options = {"cwd": directory, "env": environment, "check": True}
    output = subprocess.run([python, "train.py"], stdout=subprocess.PIPE, text=True, **options).stdout
    best_step = int(re.search(r"lowest at step (\d+)", output)[1])
    step, checkpoint = re.search(r"(\d+) attention_logit_growth warning (\S+)", output).groups()
    # The run is chaotic, so its steps depend on the processor.
    assert int(step) <= best_step + 100 < 1000 and (directory / checkpoint / "model.safetensors").exists()
    subprocess.run([python, "-m", "geomcallback", "report", "out", "-o", "report.html"], **options)
    assert "attention logit growth" in (directory / "report.html").read_text()


def test_tutorial_warns_before_the_loss_turns(tmp_path):
    check_tutorial(sys.executable, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_tutorial_runs_from_an_installation_outside_the_checkout(source, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    # The new environment sees this one's libraries, but not its editable installation of the checkout.
    venv.create(tmp_path / "environment")
    python = tmp_path / "environment/bin/python"
    (site_directory,) = tmp_path.glob("environment/lib/*/site-packages")
    subprocess.run([*pip, "--python", python, "install", "--no-deps", requirement], check=True)
    (site_directory / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    location = subprocess.check_output(
        [python, "-I", "-c", "import geomcallback; print(geomcallback.__file__)"], text=True
    )
    assert location.startswith(str(site_directory))
    check_tutorial(python, tmp_path)
