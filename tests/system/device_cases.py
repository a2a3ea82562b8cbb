"""Every public function, on the fake device and on the CPU. `test_fake_device.py` runs this file."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import geomcallback as geom
from geomcallback.config import ProbeConfig
from geomcallback.data.documents import Document
from geomcallback.distributed import DistributedContext
from geomcallback.models import precision
from geomcallback.models.language_model import inspect_model
from geomcallback.probe.probe import Probe, ProbeRequest
from tests.models import VOCAB_SIZE, build_small_tokenizer, build_tiny_model, generate_markov_ids
from tests.system.fake_device import DEVICE, SYNCHRONIZATIONS, FakeDeviceMode

TEXTS = [generate_markov_ids(384, seed) for seed in range(2)]
POINTS = torch.randn(600, 6, generator=torch.Generator().manual_seed(0))
CURVES = torch.arange(20) * 50, 4 + torch.arange(20.0).sqrt() / 2, 900 / torch.arange(1.0, 21)
LOGITS = POINTS @ POINTS[:VOCAB_SIZE].T


@pytest.fixture(autouse=True)
def simulate_gpu(monkeypatch):
    monkeypatch.setattr(
        precision, "get_reduced_precision_dtype", lambda device: torch.float16 if device == DEVICE else None
    )
    with FakeDeviceMode():
        yield


def assert_matches_cpu(compute):
    assert compute(DEVICE) == pytest.approx(compute("cpu"), rel=0.01)


def test_fake_device_rejects_mixed_devices_and_numpy():
    moved = POINTS.to(DEVICE)
    for invalid_call in (lambda: moved + POINTS, lambda: POINTS[moved[:, 0] > 0], moved.numpy):
        with pytest.raises(RuntimeError):
            invalid_call()


def test_fake_device_records_synchronizations():
    points = POINTS.to(DEVICE)
    calls = [points.cpu, points.sum().item, points.nonzero, lambda: points[points > 0], lambda: points[np.arange(3)]]
    for call in [*calls, lambda: POINTS.to(DEVICE)]:
        SYNCHRONIZATIONS.clear()
        call()
        assert len(SYNCHRONIZATIONS) == 1
    (POINTS.to(DEVICE, non_blocking=True) @ points.T).median()
    assert len(SYNCHRONIZATIONS) == 1


@pytest.mark.parametrize("document_count", [2, 9])
@pytest.mark.parametrize(("sliding_window", "context", "stride"), [(8, 256, 128), (None, 32, 1)])
def test_probe_at_settled_stride_synchronizes_at_most_ten_times(sliding_window, context, stride, document_count):
    module = build_tiny_model("mistral", sliding_window=sliding_window).to(DEVICE)
    model = inspect_model(module, DistributedContext())
    documents = [Document(np.array(generate_markov_ids(400 + seed, seed)), "") for seed in range(document_count)]
    probe, starts = Probe({"": documents}, None, context, ProbeConfig()), []
    # Transformers synchronizes once in each forward pass, to look for packed sequences. That is the model's own cost.
    module.register_forward_pre_hook(lambda *_: starts.append(len(SYNCHRONIZATIONS)))
    module.register_forward_hook(lambda *_: SYNCHRONIZATIONS.__delitem__(slice(starts.pop(), None)))
    SYNCHRONIZATIONS.clear()
    result = probe.run(model, ProbeRequest(repetition=True, previous_strides=(stride,) * document_count))
    assert (result.arithmetic, {document.stride for document in result.documents}) == ("float16", {stride})
    assert 0 < len(SYNCHRONIZATIONS) <= 10, SYNCHRONIZATIONS


class TransformedLogitsModel(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.model, self.after = build_tiny_model(), after

    def forward(self, ids):
        logits = self.after(self.model(ids).logits, ids)
        return logits.masked_fill(torch.arange(VOCAB_SIZE, device=ids.device) < 3, -math.inf)


@pytest.mark.parametrize(
    ("route", "make"),
    [
        ("factored", lambda: build_tiny_model("gpt2").bfloat16()),
        ("factored", lambda: TransformedLogitsModel(lambda logits, ids: logits * 2)),
        ("streamed", lambda: build_tiny_model("gemma2", head_dim=16, final_logit_softcapping=0.3, vocab_size=17_000)),
        ("opaque", lambda: TransformedLogitsModel(lambda logits, ids: logits + nn.functional.one_hot(ids, VOCAB_SIZE))),
    ],
)
def test_head_strategy_matches_cpu(route, make):
    def compute(device):
        texts = torch.tensor(TEXTS, device=device)
        result = geom.measure(make().to(device), texts, context=16, repetition=True, keep_states=True)
        assert (result.route, result.arithmetic) == (route, "float32" if device == "cpu" else "float16")
        return result.corr_dim, result.perplexity

    assert_matches_cpu(compute)


def test_generation_matches_cpu(tmp_path):
    def compute(device):
        options = {"tokenizer": build_small_tokenizer(bos=True), "context": 32, "generate": 64, "every": 1}
        monitor = geom.GeomMonitor(build_tiny_model().to(device), TEXTS, log_dir=tmp_path / str(device), **options)
        return monitor.step(1).corr_dim

    assert_matches_cpu(compute)


def test_score_text_and_stress_test_match_cpu():
    assert_matches_cpu(lambda device: geom.score_text(build_tiny_model().to(device), TEXTS[0]).whole.corr_dim)
    options = {"tokenizer": build_small_tokenizer(), "tokens": 128, "prompt_tokens": [120]}
    assert_matches_cpu(lambda device: geom.stress_test(build_tiny_model().to(device), **options)[0].corr_dim)


@pytest.mark.parametrize("form", [torch.clone, list], ids=["tensor", "list"])
@pytest.mark.parametrize(
    "compute",
    [
        lambda given: geom.correlation_dimension(given(torch.cat([POINTS, POINTS[:9], POINTS * 1e-4 + 3]))).dimension,
        lambda given: geom.measure_logits(given(LOGITS), torch.arange(600, device=DEVICE) % VOCAB_SIZE).perplexity,
        lambda given: geom.fractal_exponents(given(POINTS.T.bfloat16().requires_grad_())).hurst,
        lambda given: geom.fractal_exponents(given(POINTS[:, 0])).hurst,
        lambda given: geom.detect_stages(*(given(curve) for curve in CURVES)).guarded_loss,
    ],
    ids=["dimension", "logits", "fractal documents", "fractal series", "stages"],
)
def test_numeric_functions_accept_device_tensors(compute, form):
    assert compute(lambda values: form(values.to(DEVICE))) == pytest.approx(compute(torch.clone), nan_ok=True)


def test_state_functions_accept_device_tensors():
    assert_matches_cpu(lambda device: geom.effective_rank(POINTS.to(device)))
    assert_matches_cpu(lambda device: geom.nearest_neighbours(POINTS.to(device), 3)[1])
    assert_matches_cpu(lambda device: geom.degeneration_profile(POINTS.to(device)).whole.corr_dim)
