"""The names that users' programs, dashboards and scripts depend on. Entries may be added, and never removed."""

import inspect
import json
from operator import attrgetter

import pytest

import geomcallback
from geomcallback.cli.main import main
from tests.models import build_small_tokenizer, build_tiny_model, generate_markov_ids, load_speech

MONITOR_OPTIONS = (
    "tokenizer every=auto documents=None tokens=None context=None stride=auto max_overhead=0.01 on_alert=warn "
    "field=None encoding=utf-8 generate=0 temperature=0.7"
)
# Positional parameters in order, then "*", then keyword parameters. A default follows "=".
SIGNATURES = {
    "GeomCallback": f"texts=None * {MONITOR_OPTIONS}",
    "GeomMonitor": "model texts=None tokenizer=None log_dir=runs/geom * total_steps=None tokens_per_step=None "
    "sequence_length=None save=None",
    "GeomMonitor.step": "self step *",
    "GeomMonitor.saved": "self step path *",
    "GeomMonitor.state_dict": "self *",
    "GeomMonitor.load_state_dict": "self state *",
    "GeomMonitor.close": "self *",
    "measure": "model texts tokenizer=None documents=None tokens=4096 context=512 stride=auto * field=None "
    "encoding=utf-8 repetition=False generate=0 temperature=0.7 keep_states=False progress=None",
    "measure_logits": "logits ids=None *",
    "score_text": "model text tokenizer=None * context=512 window=256",
    "stress_test": "model tokenizer=None * prompt_tokens=None tokens=1024 temperature=0.7 seed=0",
    "correlation_dimension": "vectors *",
    "effective_rank": "matrix *",
    "fractal_exponents": "series *",
    "degeneration_profile": "states window=256 *",
    "nearest_neighbours": "states position count=10 *",
    "recurrence_plot": "document *",
    "byte_entropy": "text *",
    "response_entropy": "prompt response *",
    "read_history": "path *",
    "detect_stages": "steps corr_dim perplexity repetition_accuracy=None * recurrence_radius=None stride=None "
    "looping_share=None vocabulary=None",
}
SET_TAGS = """
    geom/corr_dim geom/corr_dim_stderr geom/perplexity geom/stage geom_companions/corr_dim_wide
    geom_companions/recurrence_radius geom_companions/degenerate_share geom_spectrum/hidden_rank
    geom_spectrum/mean_logit geom_probe/fit_r2 geom_fractal/hurst geom_fractal/hurst_stderr
    geom_fractal/hurst_shuffled geom_fractal/joseph geom_fractal/joseph_stderr geom_fractal/joseph_shuffled
    geom_fractal/self_similarity geom_fractal/self_similarity_stderr geom_fractal/self_similarity_shuffled
"""
RUN_TAGS = """
    geom/repetition_accuracy geom_select/guarded_loss geom_spectrum/head_rank geom_companions/closest_distance
    geom_probe/stride geom_probe/seconds geom_generation/gap geom_generation/looping_share
    geom_generation/bits_per_byte geom_generation/density_ratio geom_generation/canned_share
"""
SEGMENT_KEYS = "start end corr_dim corr_dim_wide recurrence_radius repeated_share"
EXPONENT_KEYS = "self_similarity hurst joseph hurst_published"
JSON_KEYS = {  # by path; a list stands for its first item
    "": "corr_dim corr_dim_stderr corr_dim_wide recurrence_radius fit_r2 perplexity hidden_rank mean_logit "
    "bits_per_byte degenerate_share documents context route arithmetic forward_tokens head_rank "
    "repetition_accuracy generation fractal along neighbours stress",
    "documents": "source tokens joined points stride corr_dim corr_dim_wide recurrence_radius fit_r2 perplexity "
    "problem hidden_rank mean_logit byte_entropy degeneration recurrences integral",
    "documents.byte_entropy": "bits_per_byte density bytes",
    "documents.degeneration": SEGMENT_KEYS,
    "documents.recurrences": "first second distance",
    "documents.recurrences.first": "position before after",
    "documents.integral": "radii shares fit_from fit_to",
    "generation": "samples gap looping_share canned_share bits_per_byte density_ratio",
    "generation.samples": "prompt text generated true looping entropy",
    "generation.samples.entropy": "prompt response ratio along canned",
    "fractal": f"{EXPONENT_KEYS} stderr shuffled",
    "fractal.stderr": EXPONENT_KEYS,
    "along": "whole prefixes windows degenerate collapsed_at",
    "along.windows": SEGMENT_KEYS,
    "neighbours": "first second distance",
    "stress": "prompt_tokens corr_dim geometry continuation",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_keeps_documented_parameters(name):
    parameters = inspect.signature(attrgetter(name)(geomcallback)).parameters
    positional, keywords = (part.split() for part in SIGNATURES[name].split("*"))
    actual_positional = [key for key, value in parameters.items() if value.kind is value.POSITIONAL_OR_KEYWORD]
    assert actual_positional[: len(positional)] == [item.partition("=")[0] for item in positional]
    for key, _, default in (item.partition("=") for item in positional + keywords):
        assert key in parameters and (not default or str(parameters[key].default) == default), key


def test_monitor_keeps_tags_and_record_fields(tmp_path):
    texts = {"news": [load_speech(), load_speech("1905-Roosevelt-1")]}
    options = {"tokens": 512, "context": 8, "generate": 64}
    monitor = geomcallback.GeomMonitor(build_tiny_model(), texts, build_small_tokenizer(), tmp_path, **options)
    record = monitor.step(0)
    monitor.close()
    named_set_tags = {tag.replace("/", "/news/") for tag in SET_TAGS.split()}
    assert {*SET_TAGS.split(), *RUN_TAGS.split(), *named_set_tags} <= set(record.scalars)
    assert record.step == 0 and record.stage == "undetermined"
    for name in ("corr_dim", "corr_dim_stderr", "perplexity", "repetition_accuracy"):
        assert getattr(record, name) == record.scalars[f"geom/{name}"]
    stored = geomcallback.read_history(tmp_path)
    protocol = stored.header.protocol
    assert (stored.history, stored.alerts, stored.failures) == (monitor.history, monitor.alerts, monitor.failures)
    assert (protocol.documents, protocol.tokens, protocol.context) == (4, 512, 8)
    assert (protocol.lengths, protocol.joined, len(protocol.digest)) == ((512, 512), False, 16)


def test_alert_keeps_fields():
    (alert,) = geomcallback.detect_stages([0, 5], [4, 4], [100, float("nan")]).alerts
    fields = (alert.kind, alert.step, alert.since, alert.last_healthy_step, alert.checkpoint)
    assert fields == ("non_finite", 5, 5, 0, None) and alert.message


def test_measure_json_keeps_keys(tmp_path, capsys):
    build_tiny_model().save_pretrained(tmp_path)
    build_small_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": generate_markov_ids(256)}))
    options = ["--tokens=256", "--context=8", "--along", "--neighbours=40", "--generate=64", "--stress", "--json"]
    assert main(["measure", str(tmp_path), str(tmp_path / "ids.jsonl"), *options]) == 0
    printed = json.loads(capsys.readouterr().out)
    for path, expected_keys in JSON_KEYS.items():
        value = printed
        for key in filter(None, path.split(".")):
            value = value[key]
            while isinstance(value, list):
                value = value[0]
        assert set(expected_keys.split()) <= set(value), path
