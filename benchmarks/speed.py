"""Compares speed with the authors' `corrdim` package, the peer, on a CPU.

python -m benchmarks.speed [text several vectors exact memory scaling] [definitions]
"""

import argparse
import statistics
from functools import partial

import torch

from benchmarks.common import CPU_FILE, load_results, measure_seconds, record, run_selected, with_peak
from benchmarks.sharing import FINE_STRIDE, MODELS, SPEECHES
from geomcallback import correlation_dimension, measure
from geomkernels import wait_for_compilation
from tests import reference
from tests.models import build_tiny_model, load_pretrained, load_speech

TEXT = "1905-Roosevelt-1"


def truncate_text(text, tokenizer, tokens):
    return tokenizer.decode(tokenizer.encode(text[: 12 * tokens], add_special_tokens=False)[:tokens])


def run_peer_on_text(wrapper, text, backend):
    import corrdim

    curve = corrdim.curve_from_text(text, wrapper, context_length=512, dim_reduction=8192, backend=backend)
    return corrdim.estimate_dimension_from_curve(curve).corrdim


def run_peer_on_vectors(vectors, backend):
    import corrdim

    return corrdim.estimate_dimension_from_curve(corrdim.curve_from_vectors(vectors, backend=backend)).corrdim


def compare_with_peer(file_stem, row, run_ours, run_peer, reference_value, device="cpu", **extra_values):
    run_ours()  # warms up imports, thread pools and kernels
    wait_for_compilation()
    our_time, our_value, our_peak = with_peak(run_ours, device)
    peer_time, peer_value, peer_peak = with_peak(run_peer, device)
    for _ in range((peer_time < 40) + (peer_time < 100)):  # the peer's time varies by a third between runs
        our_time, peer_time = min(our_time, measure_seconds(run_ours)[0]), min(peer_time, measure_seconds(run_peer)[0])
    record(
        file_stem, row, speedup=peer_time / our_time, our_seconds=our_time, peer_seconds=peer_time,
        our_peak_mib=our_peak, peer_peak_mib=peer_peak, definition=float(reference_value),
        our_error=our_value / reference_value - 1, peer_error=peer_value / reference_value - 1, **extra_values,
    )  # fmt: skip
    return peer_time / our_time


def compute_definitions():
    """Store the brute-force values that `benchmark_text` reads. This takes an hour, so it runs only when named."""
    for name in MODELS:
        model, tokenizer = load_pretrained(name)
        ids = tokenizer.encode(load_speech(TEXT))[:4096]

        def compute_logits(windows, model=model):
            hidden = model.base_model(windows, use_cache=False).last_hidden_state
            return hidden[:, -1 if len(windows) > 1 else 0 :].double() @ model.get_output_embeddings().weight.double().T

        record("definitions", name, corr_dim=float(reference.measure(compute_logits, ids, 512).dimension))


def compare_on_texts(row, speeches, get_reference_value):
    from corrdim.models import TransformersModelWrapper

    def compare_model(name):
        wrapper = TransformersModelWrapper(name, device="cpu", dtype=torch.float32)
        texts = [truncate_text(load_speech(title), wrapper.tokenizer, 4096) for title in speeches]
        return compare_with_peer(
            CPU_FILE,
            f"{row}, {name}",
            lambda: measure(wrapper.model, texts, wrapper.tokenizer).corr_dim,
            lambda: statistics.mean(run_peer_on_text(wrapper, text, "pytorch_fast") for text in texts),
            get_reference_value(name),
        )

    record(CPU_FILE, f"{row}, geometric mean", speedup=statistics.geometric_mean(map(compare_model, MODELS)))


def benchmark_text():
    compare_on_texts("text to dimension", [TEXT], lambda name: load_results("definitions")[name]["corr_dim"])


def benchmark_several():
    """A mean, as a run logs it. The reference is what `benchmarks.sharing` stored."""
    row = f"four texts against stride {FINE_STRIDE}"
    compare_on_texts(row, SPEECHES[:4], lambda name: statistics.mean(load_results("sharing")[name]["fine"][:4]))


def benchmark_vectors():
    model, tokenizer = load_pretrained()
    ids = torch.tensor(tokenizer.encode(load_speech(TEXT))[:4096]).view(8, 512)
    with torch.no_grad():
        points = torch.cat([model(row[None]).logits[0].log_softmax(1)[:, :8192].clone() for row in ids])
    compare_with_peer(
        CPU_FILE,
        "4,096 x 8,192 vectors",
        lambda: correlation_dimension(points).dimension,
        lambda: run_peer_on_vectors(points, "pytorch_fast"),
        reference.fit(points.unique(dim=0)).dimension,
    )


def benchmark_exact():
    def compare_model(name, tokens, context):
        model, tokenizer = load_pretrained(name)
        ids = tokenizer.encode(load_speech(TEXT)[:20_000])[:tokens]
        our_seconds = measure_seconds(lambda: measure(model, [ids], tokenizer, context=context, stride=1), 2)[0]

        def run_loop(**options):
            with torch.no_grad():
                batches = torch.tensor(ids).unfold(0, context, 1).split(2048 // context)  # our batch size
                return [model(batch, use_cache=False, **options).logits[:, -1].log_softmax(1) for batch in batches]

        all_logits_seconds, last_logit_seconds = (
            measure_seconds(run_loop, 2)[0],
            measure_seconds(lambda: run_loop(logits_to_keep=1), 2)[0],
        )
        row = f"exact windows, {name}, {tokens} tokens, context {context}"
        record(
            CPU_FILE,
            row,
            over_plain_loop=all_logits_seconds / our_seconds,
            over_last_logit_loop=last_logit_seconds / our_seconds,
            our_seconds=our_seconds,
        )

    for name in MODELS:
        compare_model(name, 576, 512)
        compare_model(name, 512, 32)


def benchmark_memory():
    ids = torch.randint(256_000, (20_000,), generator=torch.Generator().manual_seed(0))
    soft_cap = {"final_logit_softcapping": 0.3}
    for kind, width, overrides in (("llama", 128, {}), ("llama", 4096, {}), ("gemma2", 2304, soft_cap)):
        sizes = {"vocab_size": 256_000, "hidden_size": width, "head_dim": 16, "num_hidden_layers": 1}
        model = build_tiny_model(kind, tie_word_embeddings=True, **sizes, **overrides)
        with torch.no_grad():
            forward_peak = with_peak(partial(model, ids[None, :512], use_cache=False))[2]
        seconds, result, peak = with_peak(partial(measure, model, [ids], tokens=20_000, stride=256))
        row = f"20,000 tokens, vocabulary 256,000, width {width}, {result.route} head"
        record(CPU_FILE, row, peak_mib=peak, forward_peak_mib=forward_peak, seconds=seconds)


def benchmark_scaling():
    for count in (25_000, 50_000, 200_000):
        points = torch.randn(count, 8) @ torch.randn(8, 32)
        seconds, _, peak = with_peak(lambda: correlation_dimension(points))  # noqa: B023
        figures = {"ns_a_pair": 2e9 * seconds / count**2, "bytes_a_vector": peak * 2**20 / count}
        record(CPU_FILE, f"{count:,} vectors of 32", seconds=seconds, peak_mib=peak, **figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    options = parser.parse_args()
    names = [name for name in options.parts if name != "definitions"]
    if names != options.parts:
        compute_definitions()
    if names or not options.parts:
        run_selected(
            [
                benchmark_text,
                benchmark_several,
                benchmark_vectors,
                benchmark_exact,
                benchmark_memory,
                benchmark_scaling,
            ],
            names,
        )
