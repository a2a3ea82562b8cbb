"""Position pruning and operator overrides change no state."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from geomcallback import measure
from geomcallback.distributed import DistributedContext
from geomcallback.models.language_model import inspect_model
from geomcallback.models.precision import CastPolicy, PrecisionMode
from tests import reference
from tests.models import VOCAB_SIZE, build_tiny_model, generate_markov_ids

IDS = generate_markov_ids(300)


def assert_matches_brute_force(model, compute_logits, context=24):
    result, expected = measure(model, [IDS], context=context, stride=1), reference.measure(compute_logits, IDS, context)
    assert (result.corr_dim, result.perplexity) == pytest.approx((expected.dimension, expected.perplexity), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "projection"), [("llama", "o_proj"), ("gpt2", "attn.c_proj"), ("gpt_neox", "attention.dense")]
)
def test_pruning_runs_last_layer_on_output_positions_only(kind, projection):
    model, lengths = build_tiny_model(kind), {}
    block, matrix = ([m for name, m in model.named_modules() if name.endswith(end)][-1] for end in (".mlp", projection))
    next(block.children()).register_forward_hook(lambda _, args, out: lengths.update(block=out.shape[1]))
    matrix.register_forward_hook(lambda _, args, out: lengths.update(projection=args[0].shape[1]))
    with torch.profiler.profile(record_shapes=True) as profile:
        measure(model, [generate_markov_ids(1024)], context=24, stride=1)
    attentions = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    assert lengths == {"block": 1, "projection": 1}
    assert [event.input_shapes[0][2] for event in attentions[-2:]] == [24, 1]
    assert_matches_brute_force(model, lambda ids: model(ids).logits)


@given(st.integers(2, 40), st.integers(1, 40), st.sampled_from(["llama", "gpt2", "gpt_neox"]))
def test_pruning_changes_no_state(length, output_count, kind):
    model = inspect_model(build_tiny_model(kind), DistributedContext())
    ids, output_count = torch.as_tensor(IDS[: 3 * length]).view(3, length), min(output_count, length)
    assert len(model.pruning_plans) == 2
    with model.isolate_state():
        expected = model.compute_hidden_states(ids, output_count)
        for plan in model.pruning_plans:
            torch.testing.assert_close(model.compute_hidden_states(ids, output_count, pruning=plan), expected)


def test_pruning_exits_its_function_mode_on_interrupt():
    def interrupt(module, args):
        if args[0].shape[1] == 24 and len(torch.overrides._get_current_function_mode_stack()) == 2:
            raise KeyboardInterrupt

    model = build_tiny_model()
    model.model.layers[-1].self_attn.q_proj.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        measure(model, [generate_markov_ids(1024)], context=24, stride=1)
    assert not torch.overrides._get_current_function_mode_stack()


class RunningMean(nn.Module):
    def forward(self, hidden):
        return hidden + hidden.cumsum(1) / torch.arange(1, hidden.shape[1] + 1)[:, None]


@pytest.mark.parametrize("where", ["inside", "after"])
def test_pruning_is_rejected_for_block_that_mixes_positions(where):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(16, 32), RunningMean() if where == "inside" else nn.Tanh(), nn.Linear(32, 16))
    after = RunningMean() if where == "after" else nn.Identity()
    model = nn.Sequential(nn.Embedding(VOCAB_SIZE, 16), RunningMean(), block, after, nn.Linear(16, VOCAB_SIZE))
    assert_matches_brute_force(model, model)


def test_gelu_override_applies_only_during_probe():
    model = build_tiny_model("gpt2", initializer_range=0.3)
    with torch.profiler.profile() as profile:
        measure(model, [IDS], context=300)
    assert "aten::tanh" not in {event.key for event in profile.key_averages()}
    assert not any("forward" in vars(module) for module in model.modules())
    assert_matches_brute_force(model, lambda ids: model(ids).logits, context=300)


def test_gelu_override_matches_at_extreme_values():
    values = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e30, -1e9, 0, 1e-30, 1e9, 1e30])])
    with PrecisionMode(torch.device("cpu"), torch.float32, CastPolicy.UPCAST_OPERANDS):
        actual = functional.gelu(values, approximate="tanh")
    torch.testing.assert_close(actual, functional.gelu(values.double(), approximate="tanh").float())


@pytest.mark.parametrize("shape", [(256,), (1, 256), (400, 256), ()])
@pytest.mark.parametrize("options", [{}, {"beta": 0.5, "alpha": 2}])
def test_addmm_override_matches_pytorch(shape, options):
    torch.manual_seed(0)
    operands = nn.Parameter(torch.randn(shape)), torch.randn(400, 128), nn.Parameter(torch.randn(128, 256))
    with torch.no_grad(), PrecisionMode(torch.device("cpu"), torch.float32, CastPolicy.UPCAST_OPERANDS):
        actual = torch.addmm(*operands, **options)
    torch.testing.assert_close(actual, torch.addmm(*operands, **options), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_linear_override_matches_reference_for_wide_model(kind):
    model = build_tiny_model(kind, hidden_size=128)
    assert_matches_brute_force(model, lambda ids: model(ids).logits)


@given(st.integers(250, 520), st.sampled_from([1, 4]), st.booleans(), st.sampled_from([None, 0.3]))
def test_split_attention_matches_pytorch(length, key_heads, causal, scale):
    torch.manual_seed(length)
    query, key, value = (torch.randn(2, length, heads, 8).transpose(1, 2) for heads in (4, key_heads, key_heads))
    options = {"is_causal": causal, "scale": scale, "enable_gqa": True}
    with PrecisionMode(torch.device("cpu"), torch.float32, CastPolicy.UPCAST_OPERANDS):
        actual = functional.scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(actual, functional.scaled_dot_product_attention(query, key, value, **options))
    assert actual.transpose(1, 2).is_contiguous()
