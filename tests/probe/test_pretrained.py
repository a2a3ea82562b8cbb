"""Real models on real text."""

import pytest
import torch

from geomcallback import NoFitError, measure
from geomcallback.models import precision
from geomkernels import rounded_linear
from tests.models import PYTHIA, SPEECHES, LogitOffsetModel, load_pretrained, load_speech

slow = pytest.mark.slow


# From an independent float64 implementation of the definition: model, text, tokens, context, corr_dim, perplexity.
QUICK_VALUES = [
    (PYTHIA, "1946-Truman-1", 2048, 128, 5.8451, 66.673),
    (PYTHIA, "1946-Truman-1", 2048, 2048, 4.7027, 63.535),
    ("EleutherAI/pythia-70m", "1905-Roosevelt-1", 2048, 2048, 6.6683, 46.4),
    ("openai-community/gpt2", "1905-Roosevelt-1", 1024, 1024, 4.4748, 31.45),
    ("HuggingFaceTB/SmolLM2-135M", "1995-Clinton-1", 2048, 2048, 5.2444, 15.615),
]
SLOW_VALUES = [
    (PYTHIA, "1905-Roosevelt-1", 2048, 128, 7.3128, 92.593),
    (PYTHIA, "1995-Clinton-1", 2048, 128, 6.3027, 63.561),
    (PYTHIA, "1905-Roosevelt-1", 4096, 512, 7.4859, 85.521),
    ("EleutherAI/pythia-70m", "1946-Truman-1", 1024, 64, 6.292, 38.297),
    ("distilbert/distilgpt2", "1946-Truman-1", 1024, 64, 4.2486, 36.17),
]


@pytest.mark.parametrize(
    ("name", "text", "tokens", "context", "corr_dim", "perplexity"),
    [*QUICK_VALUES, *(pytest.param(*row, marks=slow) for row in SLOW_VALUES)],
)
def test_measure_matches_reference_values(name, text, tokens, context, corr_dim, perplexity):
    result = measure(load_pretrained(name)[0], [load_speech(text)], tokens=tokens, context=context, stride=1)
    assert result.corr_dim == pytest.approx(corr_dim, rel=0.01)
    assert result.perplexity == pytest.approx(perplexity, rel=0.001)


@pytest.mark.parametrize("name", [PYTHIA, pytest.param("EleutherAI/pythia-70m", marks=slow)])
def test_measure_ignores_weight_dtype_and_autocast(name):
    model, tokenizer = load_pretrained(name, torch.bfloat16)

    def dimension(model):
        return measure(model, [load_speech()], tokenizer, tokens=512, context=48, stride=4).corr_dim

    bf16_weights = dimension(model)
    expected = dimension(model.float())
    with torch.autocast("cpu", torch.bfloat16):
        autocast = dimension(LogitOffsetModel(model, 1000))
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as Accelerate does
    assert [bf16_weights, autocast, dimension(model)] == pytest.approx([expected] * 3, rel=0.005)


@pytest.mark.parametrize(("sums", "used"), [(torch.float32, "float16"), (torch.float16, "float32")])
def test_reduced_precision_is_kept_only_within_displacement_limit(monkeypatch, sums, used):
    model, tokenizer = load_pretrained()
    options = {
        "texts": [load_speech(SPEECHES[1])],
        "tokenizer": tokenizer,
        "tokens": 1024,
        "context": 256,
        "stride": 128,
    }
    expected = measure(model, **options).corr_dim
    monkeypatch.setattr(precision, "get_reduced_precision_dtype", lambda device: torch.float16)
    # Tensor-parallel layers and AMD's GPUs round their sums too.
    monkeypatch.setattr(precision, "rounded_linear", lambda *args: rounded_linear(*args).to(sums).float())
    result = measure(model, **options)
    assert (result.arithmetic, result.corr_dim) == (used, pytest.approx(expected, rel=0.005))


def test_auto_stride_shares_windows_for_trained_model():
    model, tokenizer = load_pretrained()
    result = measure(model, [load_speech(name) for name in SPEECHES[:3]], tokenizer, tokens=2048, context=128)
    assert result.corr_dim == pytest.approx((5.8451 + 7.3128 + 6.3027) / 3, rel=0.05)
    assert result.forward_tokens < 3 * 1920 * 128 / 4


def test_auto_stride_keeps_single_document_within_five_percent():
    # Half-overlapping windows give 5.28 here, as they often lack the last paragraph break.
    model, tokenizer = load_pretrained("openai-community/gpt2")
    assert measure(model, [load_speech("1905-Roosevelt-1")], tokenizer).corr_dim == pytest.approx(4.994, rel=0.05)


def require_bf16_outputs(model, layers):
    def kernel(module, args, output):
        rounded = output.to(torch.bfloat16)
        if rounded.dtype != torch.bfloat16:
            raise RuntimeError("this kernel takes only bf16")
        return rounded

    for name, module in model.named_modules():
        if name.endswith(layers):
            module.register_forward_hook(kernel)
    return model


def test_bf16_only_model_is_rejected_over_displacement_limit():
    model, tokenizer = load_pretrained()  # it would give a dimension 23% too high
    with pytest.raises(NoFitError, match="only in bf16"):
        measure(
            require_bf16_outputs(model, "query_key_value"), [load_speech()], tokenizer, tokens=512, context=48, stride=8
        )


def test_bf16_only_model_is_measured_within_displacement_limit():
    model, tokenizer = load_pretrained("openai-community/gpt2")
    options = {"texts": [load_speech()], "tokenizer": tokenizer, "tokens": 512, "context": 48, "stride": 16}
    expected = measure(model, **options).corr_dim
    result = measure(require_bf16_outputs(model, "c_attn"), **options)
    assert (result.arithmetic, result.corr_dim) == ("bfloat16", pytest.approx(expected, rel=0.02))
