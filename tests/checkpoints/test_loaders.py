import json
import pickle
import subprocess
import sys
from pathlib import Path

import lightning
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from geomcallback.checkpoints.base import LoadOptionError, LoadOptions
from geomcallback.checkpoints.sweep import find_checkpoints
from tests.models import GruLanguageModel, build_tiny_model, generate_markov_ids

INPUT_IDS = torch.tensor([generate_markov_ids(16)])
ROOT = Path(__file__).parents[2]
TRAINER_OPTIONS = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def find(run, pattern=None, **options):
    return find_checkpoints(str(run), LoadOptions(device="cpu", **options), None, pattern, None)


def assert_same_logits(actual, expected):
    outputs = [model.eval()(INPUT_IDS) for model in (actual, expected)]
    torch.testing.assert_close(*(getattr(output, "logits", output) for output in outputs), rtol=0, atol=0)


def save_compiled(model, path):
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(layer)
    model.save_pretrained(path, state_dict=torch.compile(model).state_dict())


def save_with_accelerate(model, path):
    model.config.save_pretrained(path.parent)
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(model)
    accelerator.save_state(path)


def save_fsdp_shards(model, path):
    model.config.save_pretrained(path.parent)
    dcp.save({"model": model.state_dict()}, checkpoint_id=path / "pytorch_model_fsdp_0", no_dist=True)


def save_pickle(model, path):
    model.config.save_pretrained(path)
    torch.save(model.state_dict(), path / "pytorch_model.bin")


SAVERS = {
    "shards": lambda model, path: model.save_pretrained(path, max_shard_size="20KB"),
    "compiled": save_compiled,
    "accelerate": save_with_accelerate,
    "fsdp": save_fsdp_shards,
    "pickle": save_pickle,
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("name", SAVERS)
def test_huggingface_loader_restores_weights(tmp_path, name, is_tied):
    SAVERS[name](build_tiny_model(seed=3, tie_word_embeddings=is_tied), tmp_path / "step_20")
    (checkpoint,) = find(tmp_path)
    assert checkpoint.step == 20
    assert_same_logits(checkpoint.load_model(), build_tiny_model(seed=3, tie_word_embeddings=is_tied))


ADAPTERS = {
    "lora": (200, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])),
    "no task": (200, peft.LoraConfig(target_modules=["q_proj"], use_dora=True)),
    "saved modules": (208, peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "lm_head"])),
    "resized": (208, peft.LoraConfig(task_type="CAUSAL_LM")),
    "embedding lora": (208, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["embed_tokens", "lm_head"])),
    "trainable tokens": (208, peft.LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=[3, 204])),
    "prompt": (200, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)),
    "prefix": (200, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4, prefix_projection=True)),
}


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("name", ADAPTERS)
def test_peft_loader_restores_adapter(tmp_path, name):
    vocab_size, config = ADAPTERS[name]
    build_tiny_model().save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(vocab_size)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(tmp_path / "run/checkpoint-5")
    assert_same_logits(find(tmp_path / "run")[0].load_model(), model)


def test_peft_loader_refuses_missing_adapter_weights(tmp_path):
    build_tiny_model().save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "run/step1")
    path = tmp_path / "run/step1/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"target_modules": ["q_proj", "k_proj"]}))
    with pytest.raises(ValueError, match="lacks 4 of the model's weights"):
        find(tmp_path / "run")[0].load_model()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint_is_checked_before_it_is_read(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "ran",)

    save_fsdp_shards(build_tiny_model(), tmp_path / "checkpoint-1")
    directory = tmp_path / "checkpoint-1/pytorch_model_fsdp_0"
    next(directory.glob("*.distcp")).write_bytes(b"")
    with pytest.raises(ValueError, match="is incomplete"):
        find(tmp_path)[0].load_model()
    (directory / ".metadata").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(ValueError, match="--allow-pickle"):
        find(tmp_path)[0].load_model()
    assert not (tmp_path / "ran").exists()


class GruModule(lightning.LightningModule):
    def __init__(self, optimizer_count: int = 1, is_sharded: bool = False):
        super().__init__()
        self.save_hyperparameters()
        self.model, self.automatic_optimization = GruLanguageModel(), optimizer_count == 1

    def forward(self, input_ids):
        return self.model(input_ids)

    def configure_model(self):
        if self.hparams.is_sharded:
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self(batch)[:, :-1].mT, batch[:, 1:])
        self.log("train/loss", loss)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
        return loss

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.tensor(generate_markov_ids(96)).view(6, 16))

    def configure_optimizers(self):
        return [torch.optim.SGD(self.parameters(), 0.1) for _ in range(self.hparams.optimizer_count)]


MODULE = f"{__name__}:GruModule"


def fit_lightning(directory, module, saver_options, **options):
    saver = ModelCheckpoint(directory, **{"every_n_train_steps": 2, "save_top_k": -1} | saver_options)
    lightning.Trainer(max_epochs=1, callbacks=[saver], **TRAINER_OPTIONS | options).fit(module)


@pytest.mark.parametrize("save_weights_only", [False, True])
def test_lightning_names_may_hold_a_slash(tmp_path, save_weights_only):
    options = {"filename": "{step}-{train/loss:.2f}", "save_last": True, "save_weights_only": save_weights_only}
    fit_lightning(tmp_path, module := GruModule(), options)
    checkpoints = find(tmp_path, module=MODULE)
    assert [item.step for item in checkpoints] == [2, 4, 6, 6] and checkpoints[-1].name.endswith("last.ckpt")
    assert_same_logits(checkpoints[2].load_model(), module)
    with pytest.raises(LoadOptionError, match="--module"):
        find(tmp_path)


def test_lightning_versions_are_separate_runs(tmp_path):
    for version in ("version_0", "version_1"):
        fit_lightning(tmp_path / version / "checkpoints", GruModule(), {})
    with pytest.raises(LoadOptionError, match=r"several runs.*version_0"):
        find(tmp_path, module=MODULE)
    assert len(find(tmp_path / "version_1", module=MODULE)) == 3


@pytest.mark.parametrize(
    ("optimizer_count", "saver_options", "options", "expected"),
    [
        (2, {"every_n_train_steps": 4}, {}, [2, 4, 6]),
        (2, {"every_n_train_steps": None}, {}, [6]),
        (1, {"every_n_train_steps": 1}, {"accumulate_grad_batches": 2}, [1, 2, 3]),
    ],
)
def test_lightning_step_is_on_the_loss_axis(tmp_path, optimizer_count, saver_options, options, expected):
    fit_lightning(tmp_path, GruModule(optimizer_count), saver_options, **options)
    assert [item.step for item in find(tmp_path, module=MODULE)] == expected


def test_lightning_loader_reads_compiled_submodule(tmp_path):
    module = GruModule()
    module.model = torch.compile(module.model)
    with torch.compiler.set_stance("force_eager"):
        fit_lightning(tmp_path, module, {})
        assert_same_logits(find(tmp_path, module=MODULE)[-1].load_model(), module)


class InjectedModule(GruModule):
    def __init__(self, model: torch.nn.Module, optimizer_count: int = 1, is_sharded: bool = False):
        super().__init__()
        self.model = model


def test_lightning_loader_builds_classes_of_cli_only_if_allowed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    defaults = TRAINER_OPTIONS | {"max_epochs": 1, "default_root_dir": str(tmp_path)}
    arguments = ["fit", "--model.model=tests.models.GruLanguageModel"]
    cli = LightningCLI(InjectedModule, trainer_defaults=defaults, args=arguments, save_config_callback=None)
    module = f"{__name__}:InjectedModule"
    assert_same_logits(find(tmp_path, module=module, allow_pickle=True)[0].load_model(), cli.model)
    with pytest.raises(LoadOptionError, match="--allow-pickle"):
        find(tmp_path, module=module)[0].load_model()


@pytest.mark.slow
def test_lightning_loader_reads_shards_of_two_processes(tmp_path):
    subprocess.run([sys.executable, "-m", __name__, tmp_path / "run"], check=True, cwd=ROOT)
    checkpoints = find(tmp_path / "run", module=MODULE)
    assert [item.step for item in checkpoints] == [1, 2, 3] and len(
        list(Path(checkpoints[0].name).glob("*.distcp"))
    ) == 2
    expected = GruModule()
    expected.load_state_dict(torch.load(tmp_path / "full.pt"))
    assert_same_logits(checkpoints[-1].load_model(), expected)


if __name__ == "__main__":
    sharded_module, strategy = GruModule(is_sharded=True), ModelParallelStrategy(2, 1)
    fit_lightning(sys.argv[1], sharded_module, {"every_n_train_steps": 1}, devices=2, strategy=strategy)
    full_state = {key: value.full_tensor() for key, value in sharded_module.state_dict().items()}
    if sharded_module.global_rank == 0:
        torch.save(full_state, Path(sys.argv[1]).parent / "full.pt")
