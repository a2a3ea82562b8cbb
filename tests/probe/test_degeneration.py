import numpy as np
import pytest
import torch

from geomcallback import GeomMonitor, measure, recurrence_plot, score_text, stress_test
from geomcallback.probe.generation import continue_prompts
from geomcallback.probe.session import MeasurementSession
from tests.models import (
    VOCAB_SIZE,
    GruLanguageModel,
    build_small_tokenizer,
    build_tiny_model,
    generate_markov_ids,
    load_pretrained,
    load_speech,
)


@pytest.fixture(
    scope="module", params=["EleutherAI/pythia-14m", pytest.param("HuggingFaceTB/SmolLM2-135M", marks=pytest.mark.slow)]
)
def pretrained(request):
    model, tokenizer = load_pretrained(request.param)
    return model, tokenizer, tokenizer.encode(load_speech("1905-Roosevelt-1")[:9000])[:1000]


@pytest.mark.parametrize("period", [4, 40])
def test_score_text_flags_loops(pretrained, period):
    model, tokenizer, ids = pretrained
    assert score_text(model, ids[100 : 100 + period] * (1000 // period), tokenizer, context=1024).degenerate


def test_score_text_passes_prose_and_shuffled_prose(pretrained):
    model, tokenizer, ids = pretrained
    for text in (ids, np.random.default_rng(0).permutation(ids)):
        profile = score_text(model, text, tokenizer, context=1024)
        assert (profile.degenerate, profile.collapsed_at) == (False, None)


@pytest.mark.parametrize("context", [128, 1024])
def test_score_text_locates_loop_in_one_pass(pretrained, context):
    model, tokenizer, ids = pretrained
    token_counts = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: token_counts.append(args[0].numel())):
        profile = score_text(model, ids[:600] + ids[590:600] * 40, tokenizer, context=context)
    assert profile.degenerate and 520 <= profile.collapsed_at <= 730
    assert (profile.prefixes[0].degenerate, profile.prefixes[-1].end) == (False, 1000)
    assert sum(token_counts) < (1300 if context == 1024 else 4300)


@pytest.mark.parametrize("context", [12, 24, 100])
def test_greedy_generation_follows_the_sliding_window(context):
    model, prompts = (
        build_tiny_model(initializer_range=0.5),
        np.array([generate_markov_ids(16, 1), generate_markov_ids(16, 2)]),
    )
    ids = torch.from_numpy(prompts)
    for _ in range(20):
        ids = torch.column_stack([ids, model(ids[:, -context:]).logits[:, -1].argmax(1)])
    language_model, lengths = MeasurementSession(model, None).model, []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    with language_model.isolate_state():
        assert continue_prompts(language_model, prompts, 20, context, 0, None)[0].tolist() == ids[:, 16:].tolist()
    assert lengths.count(1) == min(19, max(0, context - 16))  # the cache serves until the window slides


def test_monitor_alerts_when_generation_starts_looping(tmp_path):
    loop_bias = [0]
    model = GruLanguageModel(
        after=lambda logits, ids: (
            logits
            + loop_bias[0] * torch.nn.functional.one_hot(ids, VOCAB_SIZE) * (ids == 0)[..., None]
            + loop_bias[0] * (torch.arange(VOCAB_SIZE) == 0) / 8
        )
    )
    monitor = GeomMonitor(
        model,
        [generate_markov_ids(256, 1), generate_markov_ids(256, 2)],
        log_dir=tmp_path,
        context=16,
        generate=128,
        every=1,
    )
    for step in range(1, 7):
        loop_bias[0] = 20 * (step >= 4)
        monitor.step(step)
    assert [probe.scalars["geom_generation/looping_share"] for probe in monitor.history] == [0] * 4 + [1] * 3
    assert [(alert.kind, alert.since, alert.step) for alert in monitor.alerts] == [("degeneration", 4, 5)]


def test_stress_test_reports_each_length():
    points = stress_test(
        build_tiny_model(), build_small_tokenizer(), prompt_tokens=[32, 256], tokens=256, temperature=0
    )
    assert [(point.prompt_tokens, bool(point.continuation)) for point in points] == [(32, True), (256, False)]
    assert points[0].geometry.recurrence_radius < points[1].geometry.recurrence_radius


def test_recurrences_and_neighbours_match_brute_force(pretrained):
    model, tokenizer, ids = pretrained
    (document,) = measure(model, [ids[:300]], tokenizer, keep_states=True).documents
    states = model(torch.tensor([ids[:300]])).logits[0].detach().double().log_softmax(1)
    distances = torch.cdist(states, states).fill_diagonal_(torch.inf)
    pair = document.recurrences[0]
    assert (pair.first.position, pair.second.position) == tuple(sorted(divmod(int(distances.argmin()), 300)))
    assert pair.distance == pytest.approx(distances.min().item(), rel=1e-3)
    assert tokenizer.decode(ids[: pair.second.position + 1]).endswith(pair.second.before)
    assert [near.second.position for near in document.states.neighbours(77, 3)] == distances[77].argsort()[:3].tolist()
    plot = np.asarray(recurrence_plot(document))
    assert plot[pair.first.position * len(plot) // 300, pair.second.position * len(plot) // 300] == 0
