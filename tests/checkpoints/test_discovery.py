import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geomcallback.checkpoints.base import LoadOptions
from geomcallback.checkpoints.discovery import list_hub_checkpoints
from geomcallback.checkpoints.names import find_step
from geomcallback.checkpoints.sweep import find_checkpoints

NAME_TEMPLATES = """
    checkpoint-{} ckpt_{}.pt step-{:08} step_{} global_step{} iter_{:07} step{}-tokens5B stage2-step{}-tokens5B
    epoch=3-step={}.ckpt model_{:06}.pt gpt2-124M_{}.pt {} {}.pth.tar ep1-ba{}-rank0.pt checkpoint-2-step{}
    step-{}/model/lit_model.pth version_3/step={}-loss=2.51.ckpt step{}-unsharded
"""


@given(st.integers(0, 10**7))
def test_find_step_reads_common_names(step):
    for template in NAME_TEMPLATES.split():
        assert find_step(*template.format(step).split("/")) == step, template


@pytest.mark.parametrize(
    "name", ["ckpt.pt", "gpt2", "llama-3-final", "loss=2.51.ckpt", "last-v1.ckpt", "version_0", "run-1", "geom-2"]
)
def test_find_step_ignores_other_numbers(name):
    assert find_step(name) is None


def test_find_step_reads_thousands():
    assert find_step("step_10k.pt") == 10_000


def list_steps(directory, names, loader_name=None, pattern=None):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(json.dumps({"global_step": 15}))
    checkpoints = find_checkpoints(str(directory), LoadOptions(), loader_name, pattern, None)
    return [(item.step, str(Path(item.name).relative_to(directory))) for item in checkpoints]


def test_scan_finds_huggingface_directories_however_named(tmp_path, caplog):
    directories = ["checkpoint-100", "iter_20", "best", "final", "tmp-checkpoint-200", "logs/step_3"]
    names = [*(f"{name}/model.safetensors" for name in directories), "best/trainer_state.json", "model.safetensors"]
    assert list_steps(tmp_path, names) == [(15, "best"), (20, "iter_20"), (100, "checkpoint-100")]
    assert "final: its name has no step" in caplog.text


def test_scan_finds_nested_directories_of_one_run(tmp_path):
    names = ["a/step_2/hf/model.safetensors", "a/step_10/hf/model.safetensors"]
    assert list_steps(tmp_path, names) == [(2, "a/step_2/hf"), (10, "a/step_10/hf")]
    with pytest.raises(ValueError, match="several runs"):
        list_steps(tmp_path, ["b/step_4/hf/model.safetensors"])


def test_scan_with_loader_takes_step_from_name(tmp_path):
    names = ["ckpt_10.pt", "ckpt_2.pt", "ckpt_12.pt.tmp", "log_3.txt", "step-00000004/lit_model.pth", "ckpt.pt"]
    with pytest.raises(ValueError, match=r"to read ckpt_10\.pt, pass --loader"):
        list_steps(tmp_path, names)
    assert list_steps(tmp_path, [], "torch:load") == [(2, "ckpt_2.pt"), (4, "step-00000004"), (10, "ckpt_10.pt")]
    assert list_steps(tmp_path, [], "torch:load", "step-*/*.pth") == [(4, "step-00000004/lit_model.pth")]
    with pytest.raises(ValueError, match="that match --pattern"):
        list_steps(tmp_path, [], "torch:load", "absent*")


def test_hub_branches_are_grouped_by_stage():
    def list_stages(revisions, pattern=None):
        return [
            (item.stage, item.step) for item in list_hub_checkpoints("lab/model", LoadOptions(), revisions, pattern)
        ]

    branches = "stage1-step900-tokens9B,stage2-ingredient1-step10-tokens1B,stage1-step10-tokens1B"
    assert list_stages(branches) == [("stage1", 10), ("stage2-ingredient1", 10), ("stage1", 900)]
    assert list_stages(branches, "stage2*") == [("stage2-ingredient1", 10)]
    assert list_stages("sft-step5,dpo-step2") == [("dpo", 2), ("sft", 5)]
    assert list_stages("global-step5,global-step2") == [("", 2), ("", 5)]
    with pytest.raises(ValueError, match="have the same step"):
        list_stages("step5-seed1,step5-seed2")
