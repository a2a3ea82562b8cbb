import argparse
import json
import re
import shutil
import sys
import weakref
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from geomcallback import measure, read_history
from geomcallback.checkpoints import evaluator, registry
from geomcallback.checkpoints.base import CheckpointLoader
from geomcallback.checkpoints.huggingface import HuggingFaceLoader
from tests.checkpoints.test_loaders import MODULE, GruModule, fit_lightning
from tests.cli.helpers import SIZES, run_command, write_id_file
from tests.models import GruLanguageModel, build_tiny_model, generate_markov_ids
from tests.training import read_scalars

EXAMPLES = Path(__file__).parents[2] / "examples/loaders"


def read_curve(directory):
    return {record.step: record.perplexity for record in read_history(directory).history}


def measure_perplexity(model):
    return pytest.approx(measure(model, [generate_markov_ids(256)], context=16).perplexity, rel=1e-5)


def test_sweep_matches_live_run_and_resumes(trained, tmp_path, monkeypatch, caplog):
    run, references, load_model = tmp_path / "run", [], HuggingFaceLoader.load_model

    def load_after_previous_is_freed(*arguments):
        if any(reference() is not None for reference in references):
            pytest.fail("the previous model is still in memory")
        model = load_model(*arguments)
        references.append(weakref.ref(model.lm_head.weight))
        return model

    monkeypatch.setattr(HuggingFaceLoader, "load_model", load_after_previous_is_freed)
    build_tiny_model().save_pretrained(run / "checkpoint-0")
    for step in (2, 4):
        shutil.copytree(trained.checkpoint(step), run / f"checkpoint-{step}")
    shutil.copytree(trained.checkpoint(2), run / "\x1b[2Jcheckpoint-3", ignore=shutil.ignore_patterns("trainer_*"))
    (run / "\x1b[2Jcheckpoint-3/model.safetensors").write_bytes(b"truncated")
    assert run_command("sweep", run, *SIZES, "--fail-on-alert") == 0
    assert re.search(r"skipped .*\\x1b\[2Jcheckpoint-3", caplog.text)
    for step in (6, 8):
        shutil.copytree(trained.checkpoint(step), run / f"checkpoint-{step}")
    assert run_command("sweep", run, *SIZES, "--fail-on-alert") == 3
    assert len(references) == 3 + 1 + 2
    swept = read_history(run / "geom-sweep")
    assert [(a.kind, a.step, a.checkpoint) for a in swept.alerts] == [("collapse", 6, str(run / "checkpoint-4"))]
    for tag in ("geom/corr_dim", "geom/perplexity"):
        assert read_scalars(run)[tag] == read_scalars(trained.directory)[tag]
    assert run_command("sweep", run, *SIZES) == 0
    assert run_command("sweep", run, *SIZES, "--fail-on-alert", "--alert=collapse=off", "--out", tmp_path / "off") == 0


def test_sweep_takes_protocol_of_live_run(trained, tmp_path):
    assert run_command("sweep", trained.directory, "--output", tmp_path) == 0
    live_curve = {record.step: record.perplexity for record in trained.callback.history[1:]}
    assert read_curve(tmp_path) == pytest.approx(live_curve)


def test_sweep_records_training_loss_tokens_and_health_checks(tmp_path):
    logs = [{"step": step, "loss": float(step)} for step in range(1, 5)] + [{"step": 4, "eval_loss": 9.0}]
    for step in (2, 4):
        build_tiny_model().save_pretrained(directory := tmp_path / f"checkpoint-{step}")
        state = {"log_history": [log for log in logs if log["step"] <= step], "num_input_tokens_seen": 10 * step}
        (directory / "trainer_state.json").write_text(json.dumps(state))
    assert run_command("sweep", tmp_path, write_id_file(tmp_path), *SIZES) == 0
    history = read_history(tmp_path / "geom-sweep").history
    assert [(record.training_loss, record.tokens_seen) for record in history] == [(1.5, 20), (3.5, 40)]
    assert [step for step, _ in read_scalars(tmp_path)["geom_health/max_attention_logit"]] == [2, 4]


def test_sweep_does_not_look_up_rotated_checkpoint_on_hub(tmp_path, monkeypatch, caplog):
    open_monitor = evaluator.open_checkpoint_monitor

    def rotate_and_open(*arguments, **options):
        shutil.rmtree("run/checkpoint-2")
        return open_monitor(*arguments, **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluator, "open_checkpoint_monitor", rotate_and_open)
    for step in (1, 2, 3):
        build_tiny_model().save_pretrained(f"run/checkpoint-{step}")
    assert run_command("sweep", "run", write_id_file(tmp_path), *SIZES) == 0
    assert list(read_curve("run/geom-sweep")) == [1, 3] and "checkpoint-2: it was deleted" in caplog.text


def test_sweep_reads_lightning_checkpoints(tmp_path, caplog):
    fit_lightning(tmp_path, module := GruModule(), {"save_last": True})
    torch.save({"global_step": 3, "options": argparse.Namespace()}, tmp_path / "pickled.ckpt")
    arguments = ["sweep", tmp_path, write_id_file(tmp_path), *SIZES]
    assert run_command(*arguments) == 2
    assert run_command(*arguments, "--module", MODULE) == 0
    curve = read_curve(tmp_path / "geom-sweep")
    assert list(curve) == [2, 4, 6] and curve[6] == measure_perplexity(module) and "--allow-pickle" in caplog.text


def test_sweep_gives_each_hub_stage_its_own_curve(trained, tmp_path, monkeypatch):
    """The hub's cache stands in for the hub."""
    repository = tmp_path / "cache/models--lab--model"
    (repository / "refs").mkdir(parents=True)
    revisions = {"stage1-step40-tokens2B": 4, "stage1-step20-tokens1B": 2, "stage2-step30-tokens1B": 6, "main": 4}
    for revision, step in revisions.items():
        (repository / "refs" / revision).write_text(str(step) * 40)
        shutil.copytree(trained.checkpoint(step), repository / "snapshots" / (str(step) * 40), dirs_exist_ok=True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    options = [f"--revisions={','.join(list(revisions)[:3])}", f"--output={tmp_path / 'out'}", *SIZES]
    assert run_command("sweep", "lab/model", *options) == 0
    live = {record.step: record.perplexity for record in trained.callback.history}
    assert read_curve(tmp_path / "out/stage1") == pytest.approx({20: live[2], 40: live[4]})
    assert read_curve(tmp_path / "out/stage2") == pytest.approx({30: live[6]})


class NumpyLoader(CheckpointLoader):
    def matches(self, path):
        return path.suffix == ".npz"

    def load_model(self, path, options):
        model = GruLanguageModel()
        model.load_state_dict({key: torch.from_numpy(value) for key, value in np.load(path).items()})
        return model.to(options.resolve_device())


def test_registered_loader_extends_sweep(tmp_path):
    model = GruLanguageModel()
    model.head.weight.data *= 3
    np.savez(tmp_path / "weights_7.npz", **model.state_dict())
    registry.CHECKPOINT_LOADERS.append(NumpyLoader())
    try:
        assert run_command("sweep", tmp_path, write_id_file(tmp_path), *SIZES) == 0
    finally:
        registry.CHECKPOINT_LOADERS.pop()
    assert read_curve(tmp_path / "geom-sweep") == {7: measure_perplexity(model)}


MODEL_SOURCE = """
from types import SimpleNamespace as GPTConfig
from tests.models import GruLanguageModel

class GPT(GruLanguageModel):
    '''Has the interface of nanoGPT: a pair is returned, and without targets only the last position.'''
    def __init__(self, config):
        super().__init__(config.vocab_size)

    def forward(self, idx, targets=None):
        logits = super().forward(idx)
        return (logits[:, -1:], None) if targets is None else (logits, logits.sum())

build_model = GruLanguageModel
"""


def save_nanogpt(model, run):
    contents = {"model": torch.compile(model).state_dict(), "model_args": {"vocab_size": 200}, "iter_num": 20}
    torch.save(contents, run / "ckpt_20.pt")


def save_distributed(model, run):
    for step in (10, 20):
        dcp.save({"model": model.state_dict(), "step": step}, checkpoint_id=run / f"step-{step}", no_dist=True)
    next((run / "step-10").glob("*.distcp")).unlink()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("name", "save"), [("nanogpt", save_nanogpt), ("distributed_checkpoint", save_distributed)])
def test_example_loader_reads_its_format(tmp_path, monkeypatch, name, save):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES / f"{name}.py", tmp_path)
    Path("model.py").write_text(MODEL_SOURCE)
    np.array(generate_markov_ids(256), np.uint16).tofile("val.bin")
    model = GruLanguageModel()
    model.head.weight.data *= 3
    Path("out").mkdir()
    save(model, Path("out"))
    try:
        assert (
            run_command("sweep", "out", "val.bin", "--token-dtype=uint16", f"--loader={name}:load_model", *SIZES) == 0
        )
    finally:
        del sys.modules["model"], sys.modules[name]
    assert read_curve("out/geom-sweep") == {20: measure_perplexity(model)}
