import math
import subprocess
import sys

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from geomcallback import NoFitError, NonFiniteError, TextError, UnsupportedModelError, measure, measure_logits
from tests import reference
from tests.models import (
    VOCAB_SIZE,
    GruLanguageModel,
    build_small_tokenizer,
    build_tiny_model,
    generate_markov_ids,
    load_speech,
)

IDS = generate_markov_ids(300)


def assert_matches_definition(model, compute_logits, route, context=16, ids=IDS, rel=2e-3, **options):
    result = measure(model, [ids], context=context, stride=1, **options)
    expected = reference.measure(compute_logits, ids, context, 1 if options.get("tokenizer") else None)
    assert (result.route, result.documents[0].points) == (route, expected.points)
    assert result.corr_dim == pytest.approx(expected.dimension, rel=rel)
    assert result.corr_dim_wide == pytest.approx(expected.wide, rel=0.01)
    assert result.recurrence_radius == pytest.approx(expected.radius, rel=0.01)
    assert result.perplexity == pytest.approx(expected.perplexity, rel=1e-4)


@pytest.mark.parametrize("context", [1, 16, 299, 512])
def test_measure_matches_definition(context):
    model = build_tiny_model()
    assert_matches_definition(model, lambda ids: model(ids).logits, "factored", context)


def test_measure_prepends_bos_to_every_window():
    model = build_tiny_model()
    assert_matches_definition(
        model, lambda ids: model(ids).logits, "factored", tokenizer=build_small_tokenizer(bos=True)
    )


def test_measure_excludes_repeated_windows_except_from_perplexity():
    model = build_tiny_model()
    assert_matches_definition(model, lambda ids: model(ids).logits, "factored", ids=IDS[:200] + IDS[:150])


@pytest.mark.parametrize(
    ("after", "route"),
    [
        (None, "factored"),
        (lambda logits, ids: logits * 3 + 1000, "factored"),
        (lambda logits, ids: logits.log_softmax(-1), "factored"),
        (lambda logits, ids: logits.masked_fill(torch.arange(VOCAB_SIZE) < 3, -math.inf), "factored"),
        (lambda logits, ids: torch.tanh(logits * 3), "streamed"),
        (lambda logits, ids: torch.tanh(logits * 3).masked_fill(torch.arange(VOCAB_SIZE) < 3, -math.inf), "streamed"),
        (lambda logits, ids: logits + nn.functional.one_hot(ids, VOCAB_SIZE), "opaque"),
    ],
)
def test_head_selection_covers_logit_transforms(after, route):
    model = GruLanguageModel(after=after)
    assert_matches_definition(model, model, route, rel=0.01)


def test_factored_head_handles_truncated_vocabulary():
    model = GruLanguageModel(256, after=lambda logits, ids: logits[..., :VOCAB_SIZE])
    assert_matches_definition(model, model, "factored")


def test_streamed_head_sketches_large_vocabulary():
    model = GruLanguageModel(40_000, after=lambda logits, ids: torch.tanh(logits * 2))
    assert_matches_definition(model, model, "streamed", context=512, rel=0.02)


class NanoGPT(GruLanguageModel):
    def forward(self, idx, targets=None):
        hidden = self.mix(self.embed(idx))[0]
        if targets is None:
            return self.head(hidden[:, [-1]]), None
        logits = self.head(hidden)
        return logits, nn.functional.cross_entropy(logits.view(-1, VOCAB_SIZE), targets.view(-1))


class FunctionalHeadModel(GruLanguageModel):
    def forward(self, ids):
        return self.mix(self.embed(ids))[0] @ self.embed.weight.T


def test_precision_mode_handles_out_argument():
    class OutArgumentModel(GruLanguageModel):
        def forward(self, ids):
            mixed = self.embed.weight.new_zeros(*ids.shape, 16)
            torch.matmul(self.embed(ids).cumsum(1), self.head.weight[:16], out=mixed)
            return self.head(mixed)

    model = OutArgumentModel().half()
    assert measure(model, [IDS]).corr_dim == pytest.approx(measure(model.float(), [IDS]).corr_dim, rel=0.02)


def test_measure_handles_custom_heads():
    nano, tied = NanoGPT(), FunctionalHeadModel()
    assert_matches_definition(nano, lambda ids: nano(ids, ids.contiguous())[0], "factored")
    assert_matches_definition(tied, tied, "opaque")


def test_measure_finds_model_inside_lightning_module():
    class WrapperModule(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner, self.loss = build_tiny_model(), nn.CrossEntropyLoss()

    wrapper = WrapperModule()
    assert_matches_definition(wrapper, lambda ids: wrapper.inner(ids).logits, "factored")


@pytest.mark.parametrize("context", [16, 290])  # at 290, each has windows of another length
def test_measure_pools_documents_and_sets(context):
    model, texts = (
        build_tiny_model(),
        [generate_markov_ids(300, 1), generate_markov_ids(280, 2), generate_markov_ids(256, 3)],
    )
    result = measure(model, {"a": texts[:2], "b": texts[2:]}, context=context)
    alone = [measure(model, [ids], context=context) for ids in texts]
    dimensions = torch.tensor([part.corr_dim for part in alone])
    assert result.corr_dim == pytest.approx(dimensions.mean().item(), rel=1e-4)
    assert result.corr_dim_stderr == pytest.approx(dimensions.std().item() / 3**0.5, rel=1e-3)
    assert result.sets["b"].corr_dim == pytest.approx(alone[2].corr_dim, rel=1e-4)
    loss = sum(math.log(part.perplexity) * (len(ids) - 1) for part, ids in zip(alone, texts, strict=True)) / 833
    assert result.perplexity == pytest.approx(math.exp(loss), rel=1e-5)
    assert [document.tokens for document in result.documents] == [300, 280, 256]


def test_ranks_and_mean_logit_match_definition():
    model = GruLanguageModel(after=lambda logits, ids: logits + 40)
    result = measure(model, [IDS])

    def rank(matrix):
        singular = torch.linalg.svdvals(matrix - matrix.mean(0))
        return torch.special.entr(singular / singular.sum()).sum().exp().item()

    ids = torch.tensor([IDS])
    assert result.head_rank == pytest.approx(rank(model.head.weight), rel=1e-3)
    assert result.hidden_rank == pytest.approx(rank(model.mix(model.embed(ids))[0][0]), rel=1e-3)
    assert result.mean_logit == pytest.approx(model(ids).mean().item(), abs=1e-3)


@pytest.mark.parametrize(("lag", "accuracy"), [(7, 1), (5, 0)])
def test_repetition_accuracy_scores_copying(lag, accuracy):
    def copy(logits, ids):
        earlier = nn.functional.pad(ids, (lag, 0))[:, : ids.shape[1]]
        return logits + 9 * nn.functional.one_hot(earlier, VOCAB_SIZE)

    result = measure(GruLanguageModel(after=copy), [IDS], context=16, repetition=True)
    assert result.repetition_accuracy == pytest.approx(accuracy, abs=0.03)


@pytest.mark.parametrize("after", [None, lambda logits, ids: torch.tanh(logits * 3)])
def test_measure_allocates_no_full_logit_or_distance_matrix(after):
    class LargestTensorMode(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    tokens, vocab_size = (6000, 20_000) if after is None else (600, 100_000)
    with LargestTensorMode() as largest:
        measure(
            GruLanguageModel(vocab_size, after),
            [generate_markov_ids(tokens)],
            tokens=tokens,
            context=tokens if after else 8,
        )
    assert largest.elements < (tokens * tokens / 10 if after is None else tokens * vocab_size / 3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_measure_peak_memory_is_below_head_size():
    program = """
import torch
from benchmarks.common import with_peak
from geomcallback import measure
from tests.models import build_tiny_model, generate_markov_ids

torch.set_num_threads(2)
model = build_tiny_model(vocab_size=64_000, hidden_size=2048, head_dim=16, tie_word_embeddings=True)
print(with_peak(lambda: measure(model, [generate_markov_ids(300)]))[2])
"""
    peak_mib = float(subprocess.check_output([sys.executable, "-c", program]))
    assert peak_mib < 350  # the head takes 500


def test_measure_rejects_masked_and_encoder_decoder_models():
    sizes = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 32}
    with pytest.raises(UnsupportedModelError, match="not causal"):
        measure(transformers.BertForMaskedLM(transformers.BertConfig(**sizes, intermediate_size=32)), [IDS])
    with pytest.raises(UnsupportedModelError, match="encoder-decoder"):
        measure(transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, d_ff=32)), [IDS])
    with pytest.raises(UnsupportedModelError, match="no logits"):
        measure(build_tiny_model().model, [IDS])
    with pytest.raises(UnsupportedModelError, match="no language-model head"):
        measure(nn.Sequential(nn.Embedding(VOCAB_SIZE, 16), nn.Linear(16, 16)), [IDS])


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"texts": [[*IDS, VOCAB_SIZE]]}, TextError, "from 0 to 199"),
        ({"texts": [load_speech()]}, TextError, "needs a tokenizer"),
        ({"texts": [IDS[:100]]}, TextError, "too short: 100 tokens"),
        ({"texts": [[5, 6] * 200], "context": 8}, NoFitError, "too few distinct states: 9"),
        ({"context": 16, "stride": 9}, ValueError, "at most half"),
        ({"stride": "fast"}, ValueError, "stride must be"),
        ({"tokens": 2**21}, ValueError, "tokens must be"),
    ],
)
def test_measure_names_cause_of_invalid_input(options, error, cause):
    with pytest.raises(error, match=cause):
        measure(build_tiny_model(), **{"texts": [IDS]} | options)


def test_measure_raises_on_nan_weights():
    model = build_tiny_model()
    model.model.embed_tokens.weight.data[IDS[200]] = math.nan
    with pytest.raises(NonFiniteError):
        measure(model, [IDS])


def test_measure_caps_context_at_max_length():
    assert measure(build_tiny_model("gpt2", max_position_embeddings=24), [IDS]).context == 24


@pytest.mark.parametrize("convert", [torch.Tensor.double, torch.Tensor.half, torch.Tensor.numpy, lambda x: x + 1000])
def test_measure_logits(convert):
    model = GruLanguageModel(
        after=lambda logits, ids: (logits * 4).masked_fill(torch.arange(VOCAB_SIZE) < 3, -math.inf)
    )
    expected = reference.measure(model, IDS, 512)
    result = measure_logits(convert(model(torch.tensor([IDS]))[0].detach()), IDS)
    assert result.corr_dim == pytest.approx(expected.dimension, rel=0.01)
    assert result.perplexity == pytest.approx(expected.perplexity, rel=1e-3)


@pytest.mark.parametrize("upcast", [torch.bfloat16, torch.float32])
def test_measure_logits_rejects_rounded_logits(upcast):
    logits = GruLanguageModel()(torch.tensor([IDS]))[0] * 4 + 100
    assert math.isnan(measure_logits(logits).perplexity)
    with pytest.raises(NoFitError, match="rounding in the logits"):
        measure_logits(logits.bfloat16().to(upcast))
