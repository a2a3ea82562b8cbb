"""The experiments behind docs/fractal.md, docs/degeneration.md and docs/entropy.md.

python -m benchmarks.measures [fractal loops generations stress answers canned]
"""

import inspect
import json
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from scipy.stats import mannwhitneyu

from benchmarks.common import RESULTS_DIRECTORY, load_long_speeches, record, run_selected
from geomcallback import measure, response_entropy, score_text, stress_test
from tests.models import load_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M"
ANSWERS_PATH = RESULTS_DIRECTORY / "answers.json"  # its "canned" labels are model-labelled
load_model = cache(load_pretrained)


def compute_roc_auc(scores, labels):
    scores, labels = np.array(scores), np.array(labels)
    return float(mannwhitneyu(scores[labels], scores[~labels]).statistic / labels.sum() / (~labels).sum())


def benchmark_fractal():
    generator = np.random.default_rng(0)
    templates = ("What is {} plus {}?", "Subtract {} from {}.", "Calculate {} times {}.", "Is {} greater than {}?")

    def generate_questions():
        return "\n".join(generator.choice(templates).format(*generator.integers(2, 999, 2)) for _ in range(300))

    modules = ("argparse", "difflib", "tarfile", "pickle", "configparser", "zipfile")
    sets = {
        "prose": load_long_speeches(6),
        "python": [inspect.getsource(import_module(name))[6000:] for name in modules],
        "arithmetic": [generate_questions() for _ in range(6)],
    }
    model, tokenizer = load_model(MODEL)
    for name, measurement in measure(model, sets, tokenizer, tokens=1536, context=1536).sets.items():
        result = measurement.fractal
        record(
            "measures", f"fractal, {name}", hurst=result.hurst, hurst_stderr=result.stderr.hurst,
            published_estimator=result.hurst_published, shuffled=result.shuffled.hurst,
            self_similarity=result.self_similarity, joseph=result.joseph,
        )  # fmt: skip


def benchmark_loops():
    model, tokenizer = load_model(MODEL)
    articles = [tokenizer.encode(text[:12_000])[:1000] for text in load_long_speeches(4)]
    transforms = {
        "normal": lambda ids: ids,
        "a 4-token loop": lambda ids: ids[100:104] * 250,
        "a 40-token loop": lambda ids: ids[100:140] * 25,
        "normal, then a loop": lambda ids: ids[:500] + ids[480:500] * 25,
        "tokens shuffled": lambda ids: np.random.default_rng(0).permutation(ids),
    }
    for kind, transform in transforms.items():
        profiles = [score_text(model, transform(ids), tokenizer, context=1024) for ids in articles]
        values = {
            name: [round(reduce(getattr(profile.whole, name) for profile in profiles), 3) for reduce in (min, max)]
            for name in ("corr_dim", "corr_dim_wide", "recurrence_radius")
        }
        flags = {"flagged": sum(p.degenerate for p in profiles), "collapsed_at": [p.collapsed_at for p in profiles]}
        record("measures", f"loops, {kind}", **values, **flags)


def benchmark_generations():
    model, tokenizer = load_model(MODEL)
    starts = [tokenizer.encode(text[:12_000]) for text in load_long_speeches(9)]
    prompts = torch.tensor([ids[start : start + 32] for ids in starts for start in (200, 700, 1200)])
    torch.manual_seed(0)
    generation_options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": 288, "min_new_tokens": 288}
    greedy = model.generate(prompts, do_sample=False, **generation_options)
    sampled = model.generate(prompts, do_sample=True, top_p=0.95, top_k=0, **generation_options)
    texts = torch.cat([greedy, sampled])
    documents = measure(model, texts, tokenizer).documents
    is_greedy = np.arange(len(texts)) < len(prompts)
    signals = {
        name: [getattr(d, name) for d in documents]
        for name in ("corr_dim", "corr_dim_wide", "recurrence_radius", "perplexity")
    }
    signals["distinct 4-grams"] = [len(ids.unfold(0, 4, 1).unique(dim=0)) / (len(ids) - 3) for ids in texts]
    for name, values in signals.items():
        medians = {"greedy": np.median(np.array(values)[is_greedy]), "sampled": np.median(np.array(values)[~is_greedy])}
        record("measures", f"generations, {name}", auc=compute_roc_auc(values, ~is_greedy), **medians)
    flagged = np.array([document.degeneration.degenerate for document in documents])
    repeating = np.array(signals["distinct 4-grams"]) < 0.5
    groups = {"greedy": is_greedy, "sampled": ~is_greedy, "half_repeated": repeating, "others": ~repeating}
    record("measures", "generations, flagged", **{k: f"{flagged[v].sum()} of {v.sum()}" for k, v in groups.items()})


def benchmark_stress():
    for point in stress_test(*load_model(MODEL), prompt_tokens=[256, 512, 768, 1024]):
        values = {"corr_dim": point.corr_dim, "wide": point.geometry.corr_dim_wide}
        record("measures", f"stress, prompt of {point.prompt_tokens}", **values)


def benchmark_answers():
    """Writes the answers. A label is kept only while its answer stays the same."""
    model, tokenizer = load_model(f"{MODEL}-Instruct")
    prompts = (Path(__file__).parent / "texts/prompts.txt").read_text().splitlines()
    tokenizer.padding_side = "left"
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    generated_ids = model.generate(**batch, do_sample=False, max_new_tokens=128)[:, batch["input_ids"].shape[1] :]
    labels = (
        {row["answer"]: row["canned"] for row in json.loads(ANSWERS_PATH.read_text())} if ANSWERS_PATH.exists() else {}
    )
    texts = tokenizer.batch_decode(generated_ids, skip_special_tokens=True)
    rows = [{"prompt": p, "answer": text, "canned": labels.get(text)} for p, text in zip(prompts, texts, strict=True)]
    ANSWERS_PATH.write_text(json.dumps(rows, indent=1) + "\n")


def benchmark_canned():
    rows = [row for row in json.loads(ANSWERS_PATH.read_text()) if row["canned"] is not None]
    labels = np.array([row["canned"] for row in rows])
    results = [response_entropy(row["prompt"], row["answer"]) for row in rows]
    flags = np.array([entry.canned for entry in results])
    record(
        "measures", "canned answers", answers=len(rows), labelled_canned=int(labels.sum()), flagged=int(flags.sum()),
        flagged_rightly=int((flags & labels).sum()), ratio_auc=compute_roc_auc([e.ratio for e in results], labels),
        density_auc=compute_roc_auc([e.response.density for e in results], labels),
        length_auc=compute_roc_auc([-e.response.bytes for e in results], labels),
    )  # fmt: skip


if __name__ == "__main__":
    run_selected(
        [
            benchmark_fractal,
            benchmark_loops,
            benchmark_generations,
            benchmark_stress,
            benchmark_answers,
            benchmark_canned,
        ],
        sys.argv[1:],
    )
