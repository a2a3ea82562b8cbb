"""Models that a plain call would measure wrongly are measured rightly, or rejected with the cause."""

import copy

import pytest
import torch
from torch import nn

from geomcallback import UnsupportedModelError, measure
from geomcallback.distributed import DistributedContext
from geomcallback.models.language_model import inspect_model
from tests import reference
from tests.models import VOCAB_SIZE, GruLanguageModel, build_tiny_model, generate_markov_ids

IDS = generate_markov_ids(300)


def measure_exactly(model, **options):
    return measure(model, [IDS], context=16, stride=1, **options)


def assert_same_values(actual, expected, rel=1e-3):
    assert (actual.corr_dim, actual.perplexity) == pytest.approx((expected.corr_dim, expected.perplexity), rel=rel)


@pytest.mark.parametrize("is_tied", [False, True])
def test_model_info_describes_model(is_tied):
    model = build_tiny_model(tie_word_embeddings=is_tied, pad_token_id=2)
    info = inspect_model(model, DistributedContext()).info
    assert (info.vocab_size, info.hidden_size, info.max_length, info.pad_token_id) == (VOCAB_SIZE, 32, 512, 2)
    assert info.backbone_parameter_count == model.model.num_parameters() - VOCAB_SIZE * 32
    assert info.is_mostly_trainable and info.is_head_separable and info.is_deterministic
    assert not inspect_model(model.requires_grad_(False), DistributedContext()).info.is_mostly_trainable


def test_sequence_first_model_equals_its_batch_first_twin():
    model = GruLanguageModel()
    model.mix.batch_first = False
    options = {"generate": 64, "temperature": 0, "repetition": True}
    actual, expected = measure_exactly(model, **options), measure_exactly(GruLanguageModel(), **options)
    assert_same_values(actual, expected)
    assert (actual.route, actual.repetition_accuracy) == ("factored", expected.repetition_accuracy)
    assert [sample.text for sample in actual.generation.samples] == [s.text for s in expected.generation.samples]


@pytest.mark.parametrize("mix", [lambda x: x - x.mean(0), lambda x: x - x.mean((0, 1)), lambda x: x + x.cumsum(0) / 9])
def test_model_that_mixes_rows_in_both_layouts_is_rejected(mix):
    with pytest.raises(UnsupportedModelError, match=r"other rows\. Pass forward="):
        inspect_model(GruLanguageModel(after=lambda logits, ids: mix(logits)), DistributedContext())


def test_row_mixing_that_starts_during_training_fails_the_probe():
    from geomcallback.config import ProbeConfig
    from geomcallback.probe.probe import ProbeRequest
    from geomcallback.probe.session import MeasurementSession

    gate = [0]
    session = MeasurementSession(GruLanguageModel(after=lambda logits, ids: logits + gate[0] * logits.cumsum(0)), None)
    config, gate[0] = ProbeConfig(tokens=300, context=16), 0.2
    with pytest.raises(UnsupportedModelError, match="other rows"):
        session.run_probe(session.read_sets([IDS], config), config, ProbeRequest())


def test_stochastic_model_is_not_taken_for_row_mixing():
    model = GruLanguageModel(after=lambda logits, ids: logits + 0.01 * torch.randn_like(logits))
    assert not inspect_model(model, DistributedContext()).info.is_deterministic
    assert measure_exactly(model).perplexity == pytest.approx(measure_exactly(GruLanguageModel()).perplexity, rel=0.01)


class PositionalArgumentModel(GruLanguageModel):
    def forward(self, tokens, positions):
        assert positions.shape == tokens.shape
        return {"scores": super().forward(tokens)}


def call_with_positions(model, input_ids):
    return model(input_ids, torch.arange(input_ids.shape[1]).expand_as(input_ids))["scores"]


@pytest.mark.parametrize("forward", [call_with_positions, f"{__name__}:call_with_positions"])
def test_forward_option_covers_unknown_call(forward):
    with pytest.raises(UnsupportedModelError, match=r"positions.*Pass forward="):
        measure_exactly(PositionalArgumentModel())
    result = measure_exactly(PositionalArgumentModel(), forward=forward, generate=64)
    assert_same_values(result, measure_exactly(GruLanguageModel()))
    assert result.route == "factored" and result.generation


@pytest.mark.parametrize("forward", ["no_such_module:f", "math:no_such_function", "math:pi", "not a name"])
def test_forward_option_rejects_invalid_name(forward):
    with pytest.raises(ValueError, match=f"forward must .*{forward}"):
        measure_exactly(GruLanguageModel(), forward=forward)


def test_uninitialized_parameter_is_rejected():
    with pytest.raises(UnsupportedModelError, match=r"1\.weight is uninitialized"):
        measure_exactly(nn.Sequential(nn.Embedding(VOCAB_SIZE, 8), nn.LazyLinear(VOCAB_SIZE)))


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "llama"},
        {"kind": "gpt_oss", "head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 1},
        {"kind": "gemma2", "head_dim": 16, "attn_logit_softcapping": 0.5},
    ],
    ids=lambda options: options["kind"],
)
def test_flash_attention_is_replaced_by_same_function(options):
    model = build_tiny_model(initializer_range=0.3, **options)
    model.set_attn_implementation("eager")
    expected = measure_exactly(model)
    model.config._attn_implementation = "flash_attention_2"
    assert_same_values(measure_exactly(model), expected)
    assert model.config._attn_implementation == "flash_attention_2"


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_float8_training_is_measured_without_its_rounding(recipe):
    float8 = pytest.importorskip("torchao.float8")
    from dataclasses import replace

    model = build_tiny_model(initializer_range=0.3)
    config = replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    converted = float8.convert_to_float8_training(
        copy.deepcopy(model), config=config, module_filter_fn=lambda _, name: name != "lm_head"
    )
    ids = torch.tensor([IDS[:16]])
    rounded = converted(ids).logits
    assert_same_values(measure_exactly(converted), measure_exactly(model), rel=1e-5)
    assert torch.equal(converted(ids).logits, rounded) and not torch.allclose(rounded, model(ids).logits, atol=0.01)


def test_unknown_float8_rounding_is_rejected():
    model = GruLanguageModel()
    model.embed.register_forward_hook(lambda _, args, output: output.to(torch.float8_e4m3fn).float())
    with pytest.raises(UnsupportedModelError, match="activations to float8"):
        measure_exactly(model)


@torch.library.custom_op("geomtest::project", mutates_args=())
def project(states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return states @ weight


class CustomOperatorModel(GruLanguageModel):
    """Passes a child module's weight to an operator that needs equal dtypes."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(16, 16)

    def forward(self, ids):
        return self.head(torch.ops.geomtest.project(self.embed(ids).cumsum(1).sin(), self.mix.weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("build_model", [GruLanguageModel, CustomOperatorModel])
def test_code_that_needs_equal_dtypes_runs_in_float32(build_model, dtype):
    model = build_model().to(dtype)
    weights, ids = list(model.parameters()), torch.tensor([IDS[:16]])
    logits, result = model(ids), measure_exactly(model)
    assert all(old is new for old, new in zip(weights, model.parameters(), strict=True))
    assert torch.equal(model(ids), logits)
    expected = reference.measure(model.float(), IDS, 16)
    assert (result.arithmetic, result.corr_dim) == ("float32", pytest.approx(expected.dimension, rel=2e-3))


class Bf16Kernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, dtype=torch.bfloat16) / 100)

    def forward(self, states):
        if states.dtype != torch.bfloat16:
            raise TypeError("this kernel takes only bf16")
        return states * self.weight


def test_module_that_needs_bf16_inputs_is_measured_within_displacement_limit():
    class Model(GruLanguageModel):
        def forward(self, ids):
            states = self.mix(self.embed(ids))[0]
            return self.head(states + self.kernel(states.clone() if self.is_native else states.bfloat16()))

    model = Model()
    model.kernel, model.is_native = Bf16Kernel(), False
    expected = reference.measure(model, IDS, 16)
    model.is_native = True
    result = measure_exactly(model)
    assert (result.arithmetic, result.corr_dim) == ("bfloat16", pytest.approx(expected.dimension, rel=0.02))
