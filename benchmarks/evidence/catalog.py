"""Every run. The thresholds were chosen on the "tune" half alone."""

import random
from dataclasses import dataclass, replace

ARCHITECTURES = ("llama", "gpt_neox", "qwen2", "gpt2", "olmo", "phi")


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    name: str = ""
    half: str = ""
    seed: int = 0
    architecture: str = "llama"  # or a pretrained model's name
    hidden_size: int = 64
    layer_count: int = 2
    vocabulary: str = "bytes"  # or "bpe"
    corpus: str = "prose"  # or "code"
    steps: int = 1500
    batch_size: int = 8
    sequence_length: int = 64
    learning_rate: float = 3e-3
    warmup_steps: int = 100
    schedule: str = "cosine"
    weight_decay: float = 0.01
    clips_gradients: bool = True
    uses_bfloat16: bool = False
    pretraining_steps: int = 0  # on prose, before the monitored run
    measures_builtin_text: bool = False
    dense_protocol: str | None = None  # a second monitor, with the probes of a much longer run
    event: str | None = None  # what changes during the run
    event_step: int = 0
    event_size: float = 0
    fault: str | None = None  # the kind of fault that the run is meant to have
    twin: str | None = None  # the same run at a lower learning rate


def build_healthy_runs(draw, dense_length_factor):
    def draw_spec(**fixed):
        spec = RunSpec(
            architecture=draw.choice(ARCHITECTURES),
            hidden_size=draw.choice((32, 48, 64)),
            vocabulary=draw.choice(("bytes", "bpe")),
            corpus=draw.choice(("prose", "prose", "code")),
            learning_rate=draw.choice((2e-3, 3e-3, 6e-3)),
            schedule=draw.choice(("cosine", "linear", "constant", "cooldown")),
        )
        return replace(spec, **fixed)

    short = {"warmup_steps": 0, "learning_rate": 1e-2}
    yield "short", draw_spec(steps=80, hidden_size=16, architecture="llama", vocabulary="bytes", **short)
    for steps in (80, 120, 200, 300, 300):
        yield "short", draw_spec(steps=steps, hidden_size=draw.choice((16, 32, 64)), **short)
    for steps in (600, 600, 1000):
        yield (
            "cooldown",
            draw_spec(steps=steps, schedule="cooldown", learning_rate=1e-2, warmup_steps=draw.choice((0, 30))),
        )
    for steps in (600, 1200, 2000):
        yield "restarts", draw_spec(steps=steps, schedule="restarts", learning_rate=draw.choice((3e-3, 1e-2)))
    for steps in (600, 600, 1200):
        yield "length-warmup", draw_spec(steps=steps, event="length_warmup", event_step=steps // 2, learning_rate=6e-3)
    for size in (0.3, 0.5, 0.7):
        yield "mixture", draw_spec(event="new_domain", event_step=draw.randrange(600, 900), event_size=size)
    yield "mixture", draw_spec(event="reweighting", event_step=draw.randrange(600, 900), event_size=0.8)
    for batch_size in (1, 2, 2):
        yield (
            "small-batch",
            draw_spec(steps=2000, batch_size=batch_size, learning_rate=2e-3, clips_gradients=batch_size > 1),
        )
    for builtin in (False, False, True, True):
        fine_tune = {"steps": draw.choice((200, 600)), "pretraining_steps": 1000, "corpus": "code", "warmup_steps": 20}
        yield (
            "fine-tune",
            draw_spec(measures_builtin_text=builtin, learning_rate=draw.choice((5e-4, 2e-3)), **fine_tune),
        )
    pythia = {"architecture": "EleutherAI/pythia-14m", "vocabulary": "own", "learning_rate": 1e-4, "batch_size": 4}
    yield "pythia", draw_spec(steps=200, warmup_steps=20, **pythia)
    for architecture in ARCHITECTURES:
        dense = {"architecture": architecture, "dense_protocol": "small", "batch_size": 12}
        yield (
            "long",
            draw_spec(
                steps=int(dense_length_factor * draw.choice((2000, 3000))),
                hidden_size=draw.choice((48, 64, 96)),
                **dense,
            ),
        )
    for architecture in ARCHITECTURES:
        dense = {"architecture": architecture, "dense_protocol": "small", "batch_size": 12}
        yield "long", draw_spec(steps=int(dense_length_factor * 2500), hidden_size=64, learning_rate=4e-3, **dense)


def build_faulty_runs(draw):
    def draw_spec(fault, **fixed):
        spec = RunSpec(
            architecture=draw.choice(ARCHITECTURES),
            hidden_size=draw.choice((48, 64)),
            vocabulary=draw.choice(("bytes", "bpe")),
            schedule=draw.choice(("constant", "cooldown")),
            steps=1200,
            event_step=draw.randrange(400, 700),
            fault=fault,
        )
        return replace(spec, **fixed)

    for learning_rate in (0.04, 0.06, 0.08, 0.12):
        ramp = {"steps": 2500, "warmup_steps": 2000, "schedule": "constant", "weight_decay": 0, "vocabulary": "bytes"}
        architecture = draw.choice(("llama", "qwen2", "gpt_neox"))
        spec = draw_spec("divergence", learning_rate=learning_rate, architecture=architecture, event_step=0, **ramp)
        yield "divergence", spec
        yield "twin", replace(spec, learning_rate=0.005, fault=None)
    for size in (0.3, 0.03, 0.1, 0.05):
        drift = {
            "event": "negative_z_loss",
            "event_size": size,
            "event_step": 200,
            "uses_bfloat16": True,
            "learning_rate": 0.008,
        }
        yield "drift", draw_spec("logit_drift", steps=1000, vocabulary="bytes", weight_decay=0, **drift)
    for size in (20_000, 60_000):
        few_rows = {"event": "small_corpus", "event_size": size, "event_step": 0}
        yield (
            "overfitting",
            draw_spec("overfitting", steps=2000, vocabulary="bpe" if size > 20_000 else "bytes", **few_rows),
        )
    for size in (1_000, 15_000):
        yield "overfitting", draw_spec("overfitting", steps=1500, event="replay", event_size=size)
    for event, size in (("weight_decay", 8), ("label_noise", 0.6), ("weight_noise", 0.012), ("label_noise", 0.3)):
        yield "regression", draw_spec("regression", steps=1500, schedule="constant", event=event, event_size=size)
    for event, size in (("dropped_mask", 0), ("dropped_mask", 0), ("finite_mask", 12), ("finite_mask", 15)):
        leak = {"event": event, "event_size": size, "architecture": draw.choice(("llama", "qwen2"))}
        if size:
            leak |= {"event_step": 0, "learning_rate": 0.01}
        yield "leak", draw_spec("causality_leak", **leak)
    for size in (20, 50, 100):
        yield "spike", draw_spec("spike", event="learning_rate_spike", event_size=size)
    yield "spike", draw_spec("spike", event="reset_head")
    for event in ("nan_gradient", "nan_gradient", "nan_weight", "nan_weight"):
        yield "nan", draw_spec("nan", steps=300, event=event, event_step=draw.randrange(90, 250))
    for hidden_size, learning_rate in ((96, 0.06), (64, 0.025), (16, 0.01)):
        late_rise = {"architecture": "gpt_neox", "layer_count": 3, "vocabulary": "bpe", "weight_decay": 0}
        long_run = {"steps": 3000, "warmup_steps": 2000, "schedule": "constant", "dense_protocol": "small"}
        size = {"hidden_size": hidden_size, "learning_rate": learning_rate, "event_step": 0}
        yield "capacity", draw_spec("capacity", **size, **late_rise, **long_run)


def build_mixture_runs(draw):
    """Further changes of mixture, at the byte vocabulary and the rates where a model reacts most."""
    for architecture, size in zip(ARCHITECTURES, (0.5, 0.3, 0.7, 0.5), strict=False):
        change = {"event": "new_domain", "event_step": draw.randrange(450, 600), "event_size": size}
        corpus, schedule = draw.choice(("prose", "prose", "code")), draw.choice(("cosine", "constant"))
        yield (
            "mixture",
            RunSpec(
                architecture=architecture, corpus=corpus, schedule=schedule, steps=900, learning_rate=6e-3, **change
            ),
        )


def build_stage_runs(draw):
    """Dense curves that are held out from the tuning of the stage classifier."""
    for architecture in 2 * ARCHITECTURES:
        yield (
            "stages",
            RunSpec(
                architecture=architecture,
                hidden_size=draw.choice((48, 64)),
                vocabulary=draw.choice(("bytes", "bpe", "bpe")),
                corpus=draw.choice(("prose", "prose", "prose", "code")),
                schedule=draw.choice(("cosine", "linear", "constant", "cooldown")),
                batch_size=12,
                dense_protocol="small",
            ),
        )


def build_large_runs():
    """For a GPU: 10M to 100M parameters, on the installed Python sources."""
    base = RunSpec(
        corpus="packages",
        hidden_size=384,
        layer_count=6,
        sequence_length=512,
        batch_size=32,
        learning_rate=1e-3,
        uses_bfloat16=True,
        weight_decay=0.1,
        steps=1000,
    )
    yield "healthy", replace(base, batch_size=128, steps=1530, dense_protocol="standard")
    ramp = replace(base, warmup_steps=800, schedule="constant", weight_decay=0)
    yield "divergence", replace(ramp, learning_rate=0.02, fault="divergence")
    yield "twin", ramp
    yield "spike", replace(base, steps=600, fault="spike", event="learning_rate_spike", event_size=100, event_step=400)
    yield "overfitting", replace(base, fault="overfitting", event="small_corpus", event_size=400_000)
    yield "healthy", replace(base, hidden_size=768, layer_count=12, steps=600, learning_rate=6e-4)


def name_runs(half, runs, first_seed):
    counts, previous = {}, None
    for index, (group, spec) in enumerate(runs):
        counts[group] = counts.get(group, 0) + 1
        seed = previous.seed if group == "twin" else first_seed + index
        twin = f"{half}/twin-{counts[group]}" if group == "divergence" else None
        previous = replace(spec, name=f"{half}/{group}-{counts[group]}", half=half, seed=seed, twin=twin)
        yield previous
        if group == "pythia":
            yield replace(previous, name=f"{half}/pythia-2", learning_rate=0.1 * spec.learning_rate)
        # So high a rate may not be healthy.
        if group in ("cooldown", "restarts", "long") and spec.learning_rate >= 0.006:
            lower_rate = round(0.3 * spec.learning_rate, 4)
            yield replace(previous, name=f"{previous.name}-twin", learning_rate=lower_rate, dense_protocol=None)


def build_catalog():
    specs = list(name_runs("large", build_large_runs(), 0))
    for seed, half, dense_length_factor in ((1, "tune", 1), (2, "report", 0.6)):
        draw = random.Random(seed)
        specs += name_runs(
            half,
            [
                *build_healthy_runs(draw, dense_length_factor),
                *build_faulty_runs(draw),
                *build_mixture_runs(draw),
                *(build_stage_runs(draw) if half == "report" else ()),
            ],
            1000 * seed,
        )
    return {spec.name: spec for spec in specs}
