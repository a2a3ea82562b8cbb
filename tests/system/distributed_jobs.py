"""Jobs for two or more real processes: `torchrun -m tests.system.distributed_jobs JOB DIRECTORY`."""

import copy
import math
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from geomcallback import GeomMonitor, UnsupportedModelError, measure
from geomcallback.probe import trajectory
from tests.models import build_tiny_model, generate_markov_ids, load_pretrained, load_speech
from tests.training import TrainingRun, assert_same_training, corrupt_head_at_step, get_steps, read_scalars

RANK = int(os.environ.get("RANK", 0))
UNSHARDED = build_tiny_model()  # made now, as DeepSpeed shards whatever is made after it starts
TEXTS = [generate_markov_ids(length, seed) for seed, length in enumerate((300, 256, 271))]
GEOM = {"texts": TEXTS, "context": 16, "every": 2}


def measure_unsharded(model, texts=TEXTS):
    return measure(model, texts, context=16, repetition=True)


def gather_model(model):
    """A full copy of a model that may be sharded."""
    full_model = copy.deepcopy(UNSHARDED)
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            full_model.load_state_dict(model.state_dict())
    else:
        full_model.load_state_dict({k: getattr(v, "full_tensor", v.clone)() for k, v in model.state_dict().items()})
    return full_model


def check_run(build_run, directory):
    """Bit-identical training, the single-process number, one writer, and a stop that does not hang."""
    monitored = build_run(directory / "monitored", GEOM | {"generate": 64}).run_training()
    last, expected = monitored.callback.history[-1], measure_unsharded(gather_model(monitored.model))
    assert get_steps(monitored.callback) == [0, 2, 4] and not monitored.callback.failures
    assert last.corr_dim == pytest.approx(expected.corr_dim, rel=0.005)
    assert last.perplexity == pytest.approx(expected.perplexity, rel=0.001)
    assert last.repetition_accuracy == pytest.approx(expected.repetition_accuracy, abs=0.005)
    assert_same_training(monitored, build_run(directory / "plain", None).run_training())
    checks = [None] * dist.get_world_size()
    dist.all_gather_object(checks, monitored.callback.health_checks[-1])
    assert len({(check.training_loss, check.grad_norm, check.held_out_loss) for check in checks}) == 1
    assert checks[0].training_loss > 0 and checks[0].grad_norm > 0 and checks[0].max_attention_logit > 0
    dist.barrier()
    assert [step for step, _ in read_scalars(monitored.directory)["geom/corr_dim"]] == [0, 2, 4]
    assert len(list(monitored.directory.rglob("events.out.*"))) == 1

    # One document for several ranks, and a schedule that reads the clock.
    stopped = build_run(directory / "stopped", {"texts": TEXTS[:1], "context": 16, "on_alert": "stop"})
    stopped.after_update = corrupt_head_at_step(2, torch.nan)
    assert stopped.run_training().last_step == 2
    assert [alert.kind for alert in stopped.callback.alerts] == ["non_finite"]


def build_run_factory(integration, model=lambda: build_tiny_model(attention_dropout=0.1), options=dict):
    return lambda directory, geom: TrainingRun(integration, directory, geom, steps=4, model=model(), options=options())


def fully_shard_layers(model, mesh=None, **options):
    from torch.distributed.fsdp import fully_shard

    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def apply_tensor_parallelism(model, mesh):
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"lm_head": ColwiseParallel(output_layouts=Replicate())}
    for index in range(len(model.model.layers)):
        mlp = f"model.layers.{index}.mlp"
        plan |= {f"{mlp}.{name}": ColwiseParallel() for name in ("gate_proj", "up_proj")}
        plan[f"{mlp}.down_proj"] = RowwiseParallel()
    parallelize_module(model, mesh["tensor_parallel"], plan)
    if mesh["data_parallel"].size() > 1:
        fully_shard_layers(model, mesh["data_parallel"])


def build_lightning_factory(strategy, parallelize=None):
    def options():
        return {"devices": int(os.environ["WORLD_SIZE"]), "strategy": strategy(), "parallelize": parallelize}

    return build_run_factory("lightning.pytorch", options=options)


def build_parallel_strategy(tensor):
    from lightning.pytorch.strategies import ModelParallelStrategy

    return ModelParallelStrategy(int(os.environ["WORLD_SIZE"]) // tensor, tensor, process_group_backend="gloo")


def huggingface_ddp(directory):
    check_run(build_run_factory("huggingface", options=lambda: {"ddp_backend": "gloo"}), directory)


def huggingface_fsdp2(directory):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    dist.init_process_group("gloo")
    build_tiny_model(attention_dropout=0.1).save_pretrained(directory / "model")
    dist.barrier()

    def model():
        loaded = AutoModelForCausalLM.from_pretrained(
            directory / "model", distributed_config=DistributedConfig(fsdp_size=2)
        )
        assert hasattr(loaded.lm_head.weight, "placements")
        return loaded

    check_run(build_run_factory("huggingface", model, lambda: {"ddp_backend": "gloo"}), directory)


def huggingface_zero3(directory):
    config = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    config |= dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    models = [build_tiny_model(attention_dropout=0.1) for _ in range(3)]

    def options():
        return {"deepspeed": dict(config), "ddp_backend": "gloo", "optim": "adamw_torch"}

    check_run(build_run_factory("huggingface", models.pop, options), directory)
    from deepspeed.pipe import PipelineModule

    with pytest.raises(UnsupportedModelError, match="pipeline"):
        GeomMonitor(PipelineModule([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)], num_stages=2), TEXTS)


def ddp_on_one_gpu(directory):
    dist.init_process_group("gloo")  # NCCL refuses two processes on one device
    model = torch.nn.parallel.DistributedDataParallel(build_tiny_model().cuda())
    monitor = GeomMonitor(model, log_dir=directory, **GEOM)
    record, expected = monitor.step(0), measure_unsharded(build_tiny_model())
    assert record.corr_dim == pytest.approx(expected.corr_dim, rel=0.02)
    assert record.perplexity == pytest.approx(expected.perplexity, rel=0.001)
    monitor.close()


def lightning_ddp(directory):
    check_run(build_lightning_factory(lambda: "ddp"), directory)


def lightning_fsdp2(directory):
    job = build_lightning_factory(
        lambda: build_parallel_strategy(1), lambda model, mesh: fully_shard_layers(model, mesh["data_parallel"])
    )
    check_run(job, directory)


def lightning_tensor_parallel(directory):
    check_run(build_lightning_factory(lambda: build_parallel_strategy(2), apply_tensor_parallelism), directory)


def wrap_in_fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy({type(model.base_model.layers[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def loop_fsdp1(directory):
    dist.init_process_group("gloo")
    for original in (False, True):
        build_run = build_run_factory(
            "loop", lambda x=original: wrap_in_fsdp1(build_tiny_model(attention_dropout=0.1), use_orig_params=x)
        )
        monitored = build_run(directory / str(original), GEOM).run_training()
        assert_same_training(monitored, build_run(directory, None).run_training())
        assert monitored.callback.history[-1].corr_dim == pytest.approx(
            measure_unsharded(gather_model(monitored.model)).corr_dim, rel=0.005
        )


def lightning_module_in_fsdp1(directory):
    """As Lightning's FSDPStrategy wraps it; that strategy itself needs GPUs."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    from tests.integrations.test_trainers import ConfiguredModule

    dist.init_process_group("gloo")
    wrapped = FullyShardedDataParallel(ConfiguredModule(), device_id=torch.device("cpu"))
    assert measure_unsharded(wrapped).corr_dim == pytest.approx(
        measure_unsharded(build_tiny_model()).corr_dim, rel=0.005
    )


def sharded_bf16(directory):
    """Pythia is noisy under bf16 arithmetic; sharded mixed precision must not let that through."""
    from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, fully_shard

    dist.init_process_group("gloo")
    rounded, tokenizer = load_pretrained(dtype=torch.bfloat16)
    options = {"texts": [load_speech()], "tokenizer": tokenizer, "tokens": 512, "context": 48, "stride": 4}
    expected = measure(rounded.float(), **options).corr_dim
    model = load_pretrained(dtype=torch.bfloat16)[0].float()
    for module in (*model.gpt_neox.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.bfloat16))
    assert measure(model, **options).corr_dim == pytest.approx(expected, rel=0.005)
    precision = MixedPrecision(param_dtype=torch.bfloat16, cast_forward_inputs=True)
    assert measure(wrap_in_fsdp1(rounded, mixed_precision=precision), **options).corr_dim == pytest.approx(
        expected, rel=0.005
    )


def shared_work(directory):
    """Each rank runs its share of the windows, on every route, and failures on one rank reach all."""
    dist.init_process_group("gloo")
    capped = {"head_dim": 16, "final_logit_softcapping": 0.2}
    sharded = measure(fully_shard_layers(build_tiny_model("gemma2", **capped)), TEXTS, context=16)
    assert sharded.route == "streamed"
    assert sharded.corr_dim == pytest.approx(
        measure_unsharded(build_tiny_model("gemma2", **capped)).corr_dim, rel=0.005
    )

    model, tokens, failing = build_tiny_model(), [], []

    def count_tokens(_, args):
        if failing and RANK == 1:
            raise torch.OutOfMemoryError("out of memory")
        tokens.append(args[0].numel())

    model.model.embed_tokens.register_forward_pre_hook(count_tokens)
    measure_unsharded(model)
    single = sum(tokens)
    monitor = GeomMonitor(torch.nn.parallel.DistributedDataParallel(model), log_dir=directory, **GEOM | {"every": 1})
    tokens.clear()
    monitor.step(1)
    assert 0.45 * single < sum(tokens) < 0.55 * single
    failing.append(True)
    monitor.step(2)
    failing.clear()
    with pytest.MonkeyPatch.context() as patch:
        if RANK == 1:
            patch.setattr(trajectory, "fit_documents", lambda *_: 1 / 0)
        monitor.step(3)
    monitor.step(4)
    assert get_steps(monitor) == [0, 1, 4]
    assert ["on rank 1" in failure.message for failure in monitor.failures] == [True, True]

    monitor.step(5, math.nan if RANK == 1 else 5.0)  # the fault of one rank is an alert on all
    assert [(alert.kind, alert.step) for alert in monitor.alerts] == [("non_finite", 5)]

    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
    with pytest.raises(UnsupportedModelError, match="pipeline"):
        GeomMonitor(fully_shard_layers(build_tiny_model(), mesh["dp"]), TEXTS)


def lost_rank(directory):
    dist.init_process_group("gloo")
    model = fully_shard_layers(build_tiny_model())
    monitor = GeomMonitor(model, log_dir=directory, **GEOM)
    if RANK == 1:
        model.model.layers[0].mlp.register_forward_hook(lambda *_: 1 / 0)
    monitor.step(2)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
    dist.barrier()
    print(f"rank {RANK} passed", flush=True)
    os._exit(0)  # gloo's threads can abort the interpreter's own exit
