import copy
import math
from dataclasses import asdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from geomcallback.data.documents import Document
from geomcallback.distributed import DistributedContext
from geomcallback.errors import TextError
from geomcallback.models.language_model import inspect_model
from geomcallback.probe import health
from geomcallback.probe.health import CAUSALITY_LEAK_THRESHOLD, HealthChecker
from tests.kernels.backends import run_python
from tests.models import VOCAB_SIZE, GruLanguageModel, build_tiny_model, generate_markov_ids

DOCUMENTS = [Document(np.array(generate_markov_ids(600, seed)), str(seed)) for seed in range(3)]
ARCHITECTURES = {
    "llama": {"num_key_value_heads": 1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "mistral": {"sliding_window": 7},
    "gemma2": {"head_dim": 16, "attn_logit_softcapping": 3.0, "sliding_window": 7, "query_pre_attn_scalar": 9},
    "bloom": {},
    "mixtral": {"num_local_experts": 32},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 7},
}


def build_model(kind, **options):
    """Large initial weights give attention logits well above 1."""
    return build_tiny_model(kind, initializer_range=0.3, **ARCHITECTURES[kind] | options)


def inspect(module):
    return inspect_model(module, DistributedContext())


def run_check(module, row_length=32, token_count=128, bos=None):
    return HealthChecker(DOCUMENTS, bos, row_length, token_count).run(inspect(module))


def run_recording_ids(module, **options):
    """Return the result, and the ids of each forward pass."""
    model, batches = inspect(module), []
    checker = HealthChecker(DOCUMENTS, **{"bos": None, "row_length": 32, "token_count": 128} | options)
    with module.get_input_embeddings().register_forward_pre_hook(lambda _, args: batches.append(args[0])):
        return checker.run(model), batches


class SoftmaxRecorder(TorchFunctionMode):
    """Keeps the attention logits of a Transformers model in eager mode, which are its only 4-D softmax inputs."""

    def __init__(self, kind):
        super().__init__()
        self.logits, self.function_name = [], "max" if kind == "gpt_oss" else "softmax"

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == self.function_name and args[0].ndim == 4:
            self.logits.append(args[0][..., : args[0].shape[2]].double())
        return func(*args, **kwargs or {})


class MaskedModel(nn.Module):
    """One attention layer whose causal mask adds `mask_value`, with a learned bias for each relative position."""

    def __init__(self, mask_value=-math.inf):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.query_key = nn.Embedding(VOCAB_SIZE, 32), nn.Linear(32, 64)
        self.head, self.relative_bias = nn.Linear(32, VOCAB_SIZE), nn.Parameter(torch.zeros(1024))
        self.mask_value = mask_value

    def forward(self, ids):
        hidden, positions = self.embed(ids), torch.arange(ids.shape[1])
        query, key = self.query_key(hidden).chunk(2, -1)
        offsets = positions - positions[:, None]
        logits = query @ key.mT / 32 + 30 * self.relative_bias[offsets] + torch.where(offsets > 0, self.mask_value, 0)
        return self.head(hidden) + logits.softmax(-1) @ hidden @ self.embed.weight.T / 4


@pytest.mark.parametrize(
    ("kind", "implementation"),
    [(kind, "eager") for kind in ARCHITECTURES]
    + [(kind, "sdpa") for kind in ("llama", "gpt2", "gpt_neox", "mistral", "mixtral")]
    + [("gemma2", "flex_attention")],
)
def test_health_check_matches_brute_force(kind, implementation):
    module, reference = build_model(kind), build_model(kind)
    module.set_attn_implementation(implementation)
    reference.set_attn_implementation("eager")
    row_length = 300 if (kind, implementation) == ("llama", "sdpa") else 32  # long SDPA calls are split on a CPU
    result, (ids,) = run_recording_ids(module, row_length=row_length, token_count=4 * row_length)
    with torch.no_grad(), SoftmaxRecorder(kind) as recorder:
        logits = reference(ids).logits[1:].double()
    attention = torch.stack(recorder.logits)
    assert asdict(result) == pytest.approx(
        {
            "held_out_loss": functional.cross_entropy(logits[:, :-1].mT, ids[1:, 1:]).item(),
            "predictive_entropy": torch.special.entr(logits[:, :-1].softmax(-1)).sum(-1).mean().item(),
            "max_attention_logit": attention.max().item(),
            "attention_layer": attention.flatten(1).amax(1).argmax().item(),
            "attention_entropy": torch.special.entr(attention.softmax(-1)).sum(-1).mean().item(),
            "mean_logit": logits.mean().item(),
            "top_logit": logits.amax(-1).mean().item(),
            "logit_std": logits.std(-1, correction=0).mean().item(),
            "causality_leak": 0,
            "forward_tokens": ids.numel(),
        },
        rel=1e-4,
        abs=1e-5,
    )


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_causality_leak_is_zero_in_16_bit_models(kind, dtype):
    assert run_check(build_model(kind).to(dtype)).causality_leak == 0


def test_causality_leak_shows_dropped_mask():
    module = MaskedModel()
    model, checker = inspect(module), HealthChecker(DOCUMENTS, None, 512)
    causal = checker.run(model)
    assert causal.causality_leak == 0 and causal.attention_layer == 0
    module.mask_value = 0.0
    result = checker.run(model)
    assert result.causality_leak > 10 * CAUSALITY_LEAK_THRESHOLD
    assert result.forward_tokens == checker.forward_tokens + 3 * 512


def test_causality_leak_shows_finite_mask_defeated_in_training():
    module = MaskedModel(mask_value=-8.0)
    model, checker = inspect(module), HealthChecker(DOCUMENTS, None, 32)
    assert checker.run(model).causality_leak < CAUSALITY_LEAK_THRESHOLD
    optimizer = torch.optim.Adam(module.parameters(), 1e-2, eps=1e-12)
    for step in range(120):
        ids = torch.tensor(generate_markov_ids(512, seed=10 + step)).view(16, 32)
        optimizer.zero_grad()
        functional.cross_entropy(module(ids)[:, :-1].mT, ids[:, 1:]).backward()
        optimizer.step()
    result = checker.run(model)
    assert result.held_out_loss < math.log(8) / 2  # no causal model predicts this chain better than log(8)
    assert result.causality_leak > 0.3


def test_causality_leak_ignores_random_outputs():
    module = GruLanguageModel()
    model = inspect(module)
    module.after = lambda logits, ids: logits + 0.1 * torch.randn_like(logits)
    assert HealthChecker(DOCUMENTS, None, 32).run(model).causality_leak == 0


def test_health_check_has_no_attention_values_for_gru():
    result = run_check(GruLanguageModel())
    assert math.isnan(result.max_attention_logit) and math.isnan(result.attention_entropy)
    assert result.attention_layer is None and result.causality_leak == 0 and result.held_out_loss > 0


def test_health_check_ignores_masked_vocabulary_entries():
    expected = run_check(GruLanguageModel())
    padded = GruLanguageModel(after=lambda logits, ids: functional.pad(logits + 1000, (0, 9), value=-math.inf))
    result = run_check(padded)
    assert result.mean_logit == pytest.approx(expected.mean_logit + 1000, abs=1e-3) and result.causality_leak == 0
    assert (result.held_out_loss, result.logit_std) == pytest.approx((expected.held_out_loss, expected.logit_std), 1e-3)


def test_health_check_gives_nan_for_nan_weights():
    module = build_model("llama")
    model = inspect(module)
    module.get_input_embeddings().weight.data.fill_(math.nan)
    values = asdict(HealthChecker(DOCUMENTS, None, 32, 64).run(model))
    assert values.pop("attention_layer") is None and values.pop("forward_tokens") == 96
    assert all(map(math.isnan, values.values()))


def test_health_check_splits_rows_for_large_vocabulary(monkeypatch):
    module = build_model("llama")
    expected = run_check(module, bos=1, row_length=33)
    monkeypatch.setattr(health, "_MAX_LOGIT_COUNT", 1000)
    monkeypatch.setattr(health, "_CPU_CHUNK_ELEMENTS", 1000)
    result, batches = run_recording_ids(module, bos=1, row_length=33)
    assert [len(batch) for batch in batches] == [2, 2, 1] and all((batch[:, 0] == 1).all() for batch in batches)
    assert asdict(result) == pytest.approx(asdict(expected), rel=1e-5)


def test_health_check_leaves_training_bit_identical():
    def train(module, check):
        torch.manual_seed(1)
        optimizer, model = torch.optim.AdamW(module.parameters()), inspect(module) if check else None
        for _ in range(3):
            ids = torch.randint(VOCAB_SIZE, (2, 16))
            module(ids, labels=ids).loss.backward()
            optimizer.step()
            if check:
                HealthChecker(DOCUMENTS, None, 16, 64).run(model)
        return nn.utils.parameters_to_vector(module.parameters())

    module = build_model("gpt2").train()
    assert torch.equal(train(copy.deepcopy(module), check=True), train(module, check=False))


@given(
    lengths=st.lists(st.integers(2, 700), min_size=1, max_size=3),
    row_length=st.integers(3, 512),
    bos=st.sampled_from([None, 1]),
)
def test_health_checker_rows_respect_their_limits(lengths, row_length, bos):
    documents = [Document(np.full(length, 5, dtype=np.uint16), "constant") for length in lengths]
    module = GruLanguageModel()
    model, batches = inspect(module), []
    module.register_forward_pre_hook(lambda _, args: batches.append(args[0]))
    checker = HealthChecker(documents, bos, row_length)
    assert checker.run(model).causality_leak == 0
    (ids,) = batches
    assert ids.shape[1] <= row_length and ids.numel() == checker.forward_tokens and ids[0, -1] != ids[1, -1]
    assert (ids[1:] == 5).sum() <= min(sum(lengths[:2]), 1400)


def test_health_checker_rejects_invalid_arguments():
    with pytest.raises(TextError, match=r"lengths are \[\]"):
        HealthChecker([], None, 32)
    with pytest.raises(ValueError, match="row_length must be at least 3, but is 2"):
        HealthChecker(DOCUMENTS, 1, 2)
    with pytest.raises(ValueError, match="token_count must be at least 4, but is 3"):
        HealthChecker(DOCUMENTS, None, 32, 3)
    with pytest.raises(TextError, match="vocabulary"):
        run_check(GruLanguageModel(), bos=VOCAB_SIZE)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "bloom", "mixtral"])
def test_health_check_on_gpu_matches_cpu(kind):
    module = build_model(kind).bfloat16()
    checker = HealthChecker(DOCUMENTS, 1, 512)
    expected = checker.run(inspect(module))
    assert asdict(checker.run(inspect(module.cuda()))) == pytest.approx(asdict(expected), rel=2e-3, abs=1e-4)


@pytest.mark.slow
def test_health_check_gives_every_rank_the_same_result(tmp_path):
    """Only rank 0's model leaks, and only rank 1 has the largest attention logit, as under tensor parallelism."""
    program = """
import multiprocessing, sys, torch.distributed as dist
from tests.health.test_health import *

def run_rank(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    module = MaskedModel()
    model, checker = inspect_model(module, DistributedContext.from_default_group()), HealthChecker(DOCUMENTS, None, 32)
    module.mask_value = -math.inf if rank else 0.0
    module.relative_bias.data += rank
    return checker.run(model), checker.run(inspect_model(MaskedModel(), DistributedContext()))

with multiprocessing.get_context("fork").Pool(2) as pool:
    (first, healthy), (second, _) = pool.map(run_rank, range(2), chunksize=1)
assert first == second and first.causality_leak > 0.01, (first, second)
assert abs(first.max_attention_logit - healthy.max_attention_logit - 30) < 1e-3
"""
    run_python("-c", program, str(tmp_path / "rendezvous"))
