"""Cases for two real processes: `torchrun --nproc-per-node=2 -m tests.language_model.jobs`."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard

from geomcallback import UnsupportedModelError, measure
from geomcallback.config import ProbeConfig
from geomcallback.distributed import DistributedContext
from geomcallback.models import precision
from geomcallback.models.language_model import inspect_model
from geomcallback.probe.probe import ProbeRequest
from geomcallback.probe.session import MeasurementSession
from tests.models import VOCAB_SIZE, GruLanguageModel, build_tiny_model, generate_markov_ids

TEXTS = [generate_markov_ids(384, seed) for seed in range(4)]
CPU = torch.device("cpu")


class PositionTableModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(VOCAB_SIZE, 16), nn.Linear(16, VOCAB_SIZE)
        self.register_buffer("table", torch.randn(64, 16))

    def forward(self, ids):
        return self.head((self.embed(ids) + self.table[: ids.shape[1]]).cumsum(1).sin())


def check_fsdp1_casts_buffers_when_probe_is_first_forward():
    outputs = []
    for is_probed in (False, True):
        policy = MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16)
        model = FullyShardedDataParallel(PositionTableModel(), mixed_precision=policy, device_id=CPU)
        if is_probed:
            measure(model, TEXTS[:1], context=16)
        outputs.append(model(torch.tensor([TEXTS[0][:16]])))
        assert model.table.dtype == torch.bfloat16
    assert torch.equal(*outputs)


def check_parameter_count_covers_all_shards():
    distributed = DistributedContext.from_default_group()
    expected = inspect_model(build_tiny_model(), distributed).info
    for model in (fully_shard(build_tiny_model()), FullyShardedDataParallel(build_tiny_model(), device_id=CPU)):
        assert inspect_model(model, distributed).info == expected


def check_sharded_gru_runs_in_float32():
    expected = measure(GruLanguageModel().bfloat16(), TEXTS[:1], context=16).corr_dim
    actual = measure(fully_shard(GruLanguageModel().bfloat16()), TEXTS[:1], context=16).corr_dim
    assert actual == pytest.approx(expected, rel=0.005)


def check_unsupported_parallelism_is_rejected_under_world_mesh():
    distributed = DistributedContext.from_default_group()
    world = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("world",))
    mesh = world._unflatten(0, (1, 2), ("cp", "fsdp"))["fsdp"]
    assert inspect_model(fully_shard(build_tiny_model(), mesh=mesh), distributed).is_sharded

    stage = build_tiny_model()
    stage.model.layers = nn.ModuleDict({str(dist.get_rank()): stage.model.layers[dist.get_rank()]})
    with pytest.raises(UnsupportedModelError, match="different layers: pipeline"):
        inspect_model(stage, distributed)

    def add_other_ranks_states(module, args, output):
        total = output.clone()
        dist.all_reduce(total)
        return total

    context_parallel = build_tiny_model()
    context_parallel.model.layers[0].mlp.register_forward_hook(add_other_ranks_states)
    with pytest.raises(UnsupportedModelError, match="context parallelism"):
        inspect_model(fully_shard(context_parallel, mesh=mesh), distributed)


def run_probe(model, request, **options):
    session, config = MeasurementSession(model, None), ProbeConfig(tokens=384, **options)
    lengths = []
    with model.register_forward_pre_hook(
        lambda _, args, kwargs: lengths.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    ):
        return session.run_probe(session.read_sets(TEXTS, config), config, request), lengths


def check_sharded_probe_takes_three_passes_beyond_windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(precision, "get_reduced_precision_dtype", lambda device: torch.float16)
        result, lengths = run_probe(
            fully_shard(build_tiny_model()), ProbeRequest(repetition=True), context=128, stride=64
        )
    # The sample, the float32 repeats, the windows in one batch, and the repetition task.
    assert (result.arithmetic, lengths) == ("float16", [16, 128, 128, 63])


def check_budget_skips_same_documents_as_one_process():
    request = ProbeRequest(token_budget=30_000, repetition=True)
    actual, expected = (
        run_probe(m, request, context=32)[0] for m in (fully_shard(build_tiny_model()), build_tiny_model())
    )
    assert {document.skipped for document in expected.documents} == {False, True}
    assert [document.skipped for document in actual.documents] == [d.skipped for d in expected.documents]
    assert (actual.corr_dim, actual.perplexity) == pytest.approx((expected.corr_dim, expected.perplexity), rel=0.005)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
    dist.barrier()
    print(f"rank {dist.get_rank()} passed", flush=True)
    os._exit(0)  # gloo's threads can abort the interpreter's own exit
