"""The token budget, the containment of extras, and the float64 fallback."""

import math

import numpy as np
import pytest
import torch

from geomcallback import TextError, measure
from geomcallback.config import ProbeConfig
from geomcallback.data.documents import Document
from geomcallback.data.tokenizer import Tokenizer
from geomcallback.distributed import DistributedContext
from geomcallback.metrics import compute_scalars
from geomcallback.models.language_model import inspect_model
from geomcallback.probe import document_pass, documents, probe, summary
from geomcallback.probe.heads.factored import FactoredHead
from geomcallback.probe.probe import Probe, ProbeRequest
from tests import reference
from tests.models import (
    VOCAB_SIZE,
    GruLanguageModel,
    build_small_tokenizer,
    build_tiny_model,
    generate_markov_ids,
    load_speech,
)

DOCUMENTS = [Document(np.array(generate_markov_ids(384, seed)), str(seed)) for seed in range(4)]
EXACT_DOCUMENT_TOKENS = 353 * 32


def run_probe(module, sets=None, tokenizer=None, config=None, **request):
    model, config = inspect_model(module, DistributedContext()), config or ProbeConfig()
    return Probe(sets or {"": DOCUMENTS}, tokenizer, 32, config).run(model, ProbeRequest(**request))


def test_probe_takes_another_model_at_each_run():
    shared = Probe({"": DOCUMENTS}, None, 32, ProbeConfig(stride=4))
    for seed in range(2):
        result = shared.run(inspect_model(build_tiny_model(seed=seed), DistributedContext()), ProbeRequest())
        assert result.corr_dim == run_probe(build_tiny_model(seed=seed), config=ProbeConfig(stride=4)).corr_dim
    with pytest.raises(TextError, match="from 0 to 99"):
        shared.validate(inspect_model(build_tiny_model(vocab_size=100), DistributedContext()))
    with pytest.raises(ValueError, match="maximum length of 24, got 32"):
        shared.validate(inspect_model(build_tiny_model(max_position_embeddings=24), DistributedContext()))


@pytest.mark.parametrize(
    "options", [{}, {"kind": "gemma2", "head_dim": 16, "final_logit_softcapping": 0.3}], ids=["factored", "streamed"]
)
def test_forward_tokens_count_every_pass(options):
    module, token_counts = build_tiny_model(**options), []
    model = inspect_model(module, DistributedContext())
    module.get_input_embeddings().register_forward_pre_hook(lambda _, args: token_counts.append(args[0].numel()))
    tokenizer = Tokenizer(build_small_tokenizer(bos=True))
    result = Probe({"": DOCUMENTS[:2]}, tokenizer, 48, ProbeConfig(generate=64)).run(
        model, ProbeRequest(repetition=True)
    )
    assert compute_scalars(result)["geom_probe/forward_tokens"] == sum(token_counts)


@pytest.mark.parametrize(
    ("budget", "min_count", "expected_count"), [(0, 0, 0), (0, 1, 1), (38_000, 0, 2), (10**6, 0, 4)]
)
def test_budget_skips_documents_and_changes_no_value(budget, min_count, expected_count):
    full = run_probe(build_tiny_model("gpt2"), repetition=True)
    result = run_probe(build_tiny_model("gpt2"), repetition=True, token_budget=budget, min_document_count=min_count)
    assert [document.skipped for document in result.documents] == [index >= expected_count for index in range(4)]
    assert result.forward_tokens <= max(budget, 22_000 + min_count * EXACT_DOCUMENT_TOKENS)
    for document in result.documents[expected_count:]:
        assert document.problem is None and document.integral is None and not document.recurrences
        assert np.isnan([document.corr_dim, document.corr_dim_wide, document.hidden_rank]).all()
        assert document.loss == pytest.approx(math.log(VOCAB_SIZE), rel=0.02)
    scalars, expected = compute_scalars(result), [document.corr_dim for document in full.documents[:expected_count]]
    assert scalars["geom_probe/document_count"] == expected_count
    assert scalars.get("geom/corr_dim") == (pytest.approx(np.mean(expected), rel=1e-4) if expected else None)
    assert math.log(result.perplexity) == pytest.approx(np.mean([document.loss for document in result.documents]))


def test_budget_holds_over_several_groups_and_sets(monkeypatch):
    monkeypatch.setattr(document_pass, "_MAX_TABLE_ELEMENTS", 0)
    monkeypatch.setattr(document_pass, "_MIN_GROUP_TOKENS", 384)
    result = run_probe(build_tiny_model("gpt2"), {"a": DOCUMENTS[:2], "b": DOCUMENTS[2:]}, token_budget=35_000)
    assert [document.skipped for document in result.documents] == [False, True, False, True]
    assert result.forward_tokens <= 35_000


@pytest.mark.parametrize(
    ("owner", "name", "is_missing"),
    [
        (probe, "continue_prompts", lambda result: result.generation is None),
        (probe, "check_repetitions", lambda result: math.isnan(result.repetition_accuracy)),
        (FactoredHead, "compute_weight_rank", lambda result: math.isnan(result.head_rank)),
        (summary, "compute_effective_ranks", lambda result: math.isnan(result.hidden_rank)),
        (summary, "build_state_map", lambda result: result.documents[0].state_map is None),
        (summary, "build_recurrences", lambda result: not result.recurrences),
        (documents, "byte_entropy", lambda result: math.isnan(result.bits_per_byte)),
    ],
)
def test_failing_extra_costs_only_itself(monkeypatch, caplog, owner, name, is_missing):
    arguments = (
        GruLanguageModel(),
        {"": DOCUMENTS[:2]},
        Tokenizer(build_small_tokenizer()),
        ProbeConfig(generate=64, stride=8),
    )
    expected = run_probe(*arguments, repetition=True, map_first=True)
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    result = run_probe(*arguments, repetition=True, map_first=True)
    assert is_missing(result) and not is_missing(expected)
    assert result.corr_dim == expected.corr_dim
    assert caplog.text.count("ZeroDivisionError") == 1


def test_generation_samples_only_ids_of_tokenizer():
    model = inspect_model(GruLanguageModel(4 * VOCAB_SIZE), DistributedContext())
    with model.isolate_state():
        ids, _ = probe.continue_prompts(
            model, DOCUMENTS[0].ids[None, :8], 200, 16, 1.0, Tokenizer(build_small_tokenizer())
        )
    assert 0.9 * VOCAB_SIZE < ids.max() < VOCAB_SIZE


@pytest.mark.parametrize(
    "after",
    [None, lambda logits, ids: torch.tanh(logits / 9) * 9, lambda logits, ids: logits + 0 * ids[..., None]],
    ids=["factored", "streamed", "opaque"],
)
def test_states_too_close_for_float32_are_measured_in_float64(after):
    """Early in training, a model can predict almost the same distribution at every position."""
    model = GruLanguageModel(after=after)
    model.head.weight.data *= 1e-6
    model.head.bias.data.normal_(0, 3)
    ids = DOCUMENTS[0].ids.tolist()
    result = measure(model, [ids], context=16, stride=1)
    assert model.head.weight.dtype == torch.float32
    expected = reference.measure(model.double(), ids, 16)
    assert (result.arithmetic, result.corr_dim) == ("float64", pytest.approx(expected.dimension, rel=1e-3))


def test_healthy_byte_level_run_has_dimension_at_every_early_step():
    """Around step 10 this model predicts little but byte frequencies, which float32 cannot resolve."""
    ids = torch.tensor(list(load_speech().encode()))
    texts = [list(load_speech(name).encode()[300:1324]) for name in ("1828-Adams-1", "1891-Harrison-1", "1975-Ford-1")]
    model, results = build_tiny_model(vocab_size=256, hidden_size=16, intermediate_size=32), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for step in range(1, 15):
        batch = ids[torch.randint(len(ids) - 32, (16, 1)) + torch.arange(32)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step >= 8 and step % 2 == 0:
            results.append(measure(model, texts, context=32))
    assert "float64" in {result.arithmetic for result in results}
    assert not any(document.problem for result in results for document in result.documents)


@pytest.mark.parametrize("rank", [0, 3])
def test_singular_head_matches_definition(rank):
    model = GruLanguageModel()
    model.head.weight.data = model.head.weight.data[:, :rank] @ torch.randn(rank, 16)
    (document,) = run_probe(model, {"": DOCUMENTS[:1]}, config=ProbeConfig(stride=1)).documents
    if rank:
        assert document.corr_dim == pytest.approx(reference.measure(model, DOCUMENTS[0].ids, 32).dimension, rel=0.01)
    else:
        assert "coincide" in document.problem


@pytest.mark.parametrize("period", [None, 5, 90])
def test_degenerate_share_separates_loops_from_prose_under_small_model(period):
    texts = [list(load_speech(name).encode()[500:1524]) for name in ("1905-Roosevelt-1", "1995-Clinton-1")]
    texts = [ids[:600] + (ids[600 : 600 + period] * 99)[:424] for ids in texts] if period else texts
    result = measure(build_tiny_model(vocab_size=256, max_position_embeddings=1024), texts, context=1024)
    assert all(document.degeneration.degenerate for document in result.documents)  # by a trained model's limits
    assert result.degenerate_share == (period is not None)
