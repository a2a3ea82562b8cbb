"""The examples for other training stacks run, and the monitor agrees with each stack's own logits."""

import math
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from geomcallback import read_history

EXAMPLES = Path(__file__).parents[2] / "examples/stacks"


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    def run(name, step_count=2):
        monkeypatch.setattr(sys, "argv", [name, f"--steps={step_count}", f"--output={tmp_path}"])
        torch.manual_seed(0)
        return runpy.run_path(str(EXAMPLES / f"{name}.py"))

    monkeypatch.syspath_prepend(EXAMPLES)
    yield run
    torch.compiler.set_stance("default")


@torch.no_grad()
def assert_monitor_matches(monitor, compute_logits, ids, steps):
    """`compute_logits` maps [length] ids to [length, vocabulary] logits. It gets one window at a time."""
    assert [record.step for record in monitor.history] == steps and not monitor.failures
    record = monitor.history[-1]
    context, ids = monitor.protocol.context, torch.tensor(ids[: monitor.protocol.lengths[0]])
    (stride,) = record.strides
    rows = [compute_logits(ids[:context])]
    for start in range(context, len(ids), stride):
        end = min(start + stride, len(ids))
        rows.append(compute_logits(ids[end - context : end])[start - end :])
    loss = torch.nn.functional.cross_entropy(torch.cat(rows)[:-1].cpu(), ids[1:])
    assert record.perplexity == pytest.approx(math.exp(loss), rel=1e-4)
    assert record.perplexity < monitor.history[0].perplexity and math.isfinite(record.training_loss)
    assert all(math.isfinite(check.held_out_loss) for check in monitor.health_checks)
    assert any(math.isfinite(check.grad_norm) for check in monitor.health_checks)


@pytest.mark.stacks
@pytest.mark.parametrize("name", ["accelerate_loop", "fabric_loop"])
def test_loop_example_matches_model_logits(name, run_example):
    names = run_example(name)
    model = names["model"].eval()
    assert_monitor_matches(
        names["monitor"], lambda ids: model(ids[None].to(model.device)).logits[0], names["HELD_OUT_IDS"][0], [0, 1, 2]
    )


@pytest.mark.stacks
def test_olmo_example_matches_model_logits_after_resume(run_example, tmp_path):
    first = run_example("olmo_trainer")["callbacks"]["geom"].monitor
    names = run_example("olmo_trainer", 4)
    monitor, train_module = names["callbacks"]["geom"].monitor, names["train_module"]
    assert [record.perplexity for record in monitor.history[:3]] == [record.perplexity for record in first.history]
    steps = [record.step for record in read_history(tmp_path).history]
    assert steps[:3] == [0, 1, 2] and steps[-1] == 4
    assert_monitor_matches(
        monitor, lambda ids: train_module.model_forward(ids[None])[0], names["HELD_OUT_IDS"][0], steps
    )


@pytest.mark.stacks
def test_torchtitan_example_matches_model_logits(run_example):
    names = run_example("torchtitan_model", 1)
    model, device = names["model"], names["device"]

    def compute_logits(ids):
        positions = torch.arange(len(ids), device=device)
        return model(ids.to(device), positions, model._get_attention_metadata(positions))

    assert_monitor_matches(names["monitor"], compute_logits, names["HELD_OUT_IDS"][0], [0, 1])
    ids = torch.tensor(names["HELD_OUT_IDS"][0][:16], device=device)
    expected = compute_logits(ids)
    model._skip_lm_head = True  # as torchtitan's trainer sets it for a chunked loss
    torch.testing.assert_close(names["compute_logits"](model, ids[None])[0], expected)


def test_documentation_quotes_examples():
    page = (EXAMPLES.parents[1] / "docs/other-stacks.md").read_text()
    fragments = [part for block in re.findall(r"```py\n(.*?)```", page, re.DOTALL) for part in block.split("    ...\n")]
    sources = [path.read_text() for path in EXAMPLES.glob("*.py")]
    assert fragments and not [fragment for fragment in fragments if not any(fragment in source for source in sources)]
