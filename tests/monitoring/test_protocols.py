"""Which protocol a run gets, and what its probes measure."""

import math

import pytest
from torch import nn

from geomcallback import GeomCallback, GeomMonitor, measure
from tests.models import GruLanguageModel, build_small_tokenizer, build_tiny_model, generate_markov_ids

LONG_RUN = {"total_steps": 1000, "tokens_per_step": 100_000}
TEXTS = [generate_markov_ids(256, seed) for seed in range(8)]


def get_sizes(monitor):
    return monitor.protocol.documents, monitor.protocol.tokens, monitor.protocol.context


def test_long_run_gets_the_standard_protocol_on_the_builtin_prose(tmp_path, caplog):
    model = build_tiny_model(num_hidden_layers=1)
    monitor = GeomMonitor(model, tokenizer=build_small_tokenizer(), log_dir=tmp_path, **LONG_RUN)
    assert (get_sizes(monitor), monitor.protocol.lengths) == ((8, 2048, 512), (2048,) * 8)
    # An untrained model needs exact windows, which this run cannot pay for.
    records = [record for step in range(9) if (record := monitor.step(step))]
    assert len(records) > 1 and caplog.text.count("fewer documents or of none") == 1
    for record in records:
        assert math.isnan(record.corr_dim) and record.measured_documents == () and record.problem is None
        assert record.scalars["geom_probe/document_count"] == 0 and record.scalars["geom_probe/forward_tokens"] < 70_000
        assert math.exp(sum(record.document_losses) / 8) == pytest.approx(record.perplexity)


def test_late_probe_has_a_dimension_whatever_it_costs(tmp_path):
    model = build_tiny_model(num_hidden_layers=1)
    monitor = GeomMonitor(
        model, TEXTS, log_dir=tmp_path, protocol="standard", sequence_length=64, total_steps=10, tokens_per_step=1
    )
    record = monitor.step(10)
    assert 0 < len(record.measured_documents) < 8
    expected = measure(model, [TEXTS[index] for index in record.measured_documents], context=64, stride=1)
    assert record.corr_dim == pytest.approx(expected.corr_dim, rel=0.05)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (4, 1024, 32)),
        ({"sequence_length": 16, "protocol": "standard"}, (8, 2048, 16)),
        (LONG_RUN | {"protocol": "small"}, (4, 1024, 32)),
        (LONG_RUN | {"documents": 2, "context": 8, "max_overhead": 1e-6}, (2, 2048, 8)),
    ],
)
def test_options_and_the_training_length_override_the_protocol(tmp_path, options, expected):
    assert get_sizes(GeomMonitor(GruLanguageModel(), TEXTS[:1], log_dir=tmp_path, **options)) == expected


def test_resume_keeps_the_stored_protocol_when_the_run_is_extended(tmp_path):
    short = GeomMonitor(GruLanguageModel(), TEXTS[:1], log_dir=tmp_path)
    short.step(1)
    extended = GeomMonitor(GruLanguageModel(), TEXTS[:1], log_dir=tmp_path, sequence_length=8, **LONG_RUN)
    extended.load_state_dict(short.state_dict())
    assert (extended.protocol, extended.history) == (short.protocol, short.history)


def test_protocol_of_another_run_is_taken_and_a_mismatch_is_named(tmp_path, caplog):
    reference = GeomMonitor(GruLanguageModel(), TEXTS, log_dir=tmp_path / "a/geom", documents=2, tokens=256, context=6)
    reference.close()
    same = GeomMonitor(GruLanguageModel(), TEXTS, log_dir=tmp_path / "b", protocol=tmp_path / "a", **LONG_RUN)
    assert same.protocol == reference.protocol and "another curve" not in caplog.text
    other = GeomMonitor(GruLanguageModel(), TEXTS[2:], log_dir=tmp_path / "c", protocol=str(tmp_path / "a"))
    assert get_sizes(other) == (2, 256, 6) and "another curve" in caplog.text and "token ids differ" in caplog.text


def test_rounded_float32_logits_keep_their_dimension_and_are_no_collapse(tmp_path):
    class OffsetModel(nn.Module):
        """Adds an offset after the head, which rounds the logits in float32."""

        def __init__(self):
            super().__init__()
            self.model, self.offset = GruLanguageModel(), 0.0

        def forward(self, ids):
            return self.model(ids) + self.offset + 0 * ids[..., None]

    model = OffsetModel()
    monitor = GeomMonitor(model, TEXTS[:2], log_dir=tmp_path, context=8, every=1)
    for step in range(1, 5):
        model.offset = 1e6 * (step > 2)
        monitor.step(step)
    assert monitor.history[-1].corr_dim == pytest.approx(monitor.history[0].corr_dim, rel=0.01) and not monitor.alerts


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0}, {"every": "often"}, {"every": 2.5}, {"every": True}, {"documents": 0}, {"tokens": 5},
        {"context": -1}, {"stride": 0}, {"max_overhead": 0}, {"max_overhead": "1%"}, {"on_alert": "page"},
        {"generate": 5}, {"temperature": -1}, {"encoding": "klingon"}, {"texts": "no/such/file"}, {"texts": {}},
        {"protocol": "large"}, {"protocol": 3}, {"log_text": "no"}, {"report_to": "fax"}, {"forward": 3},
        {"alerts": {"colapse": False}}, {"alerts": {"collapse": -1}}, {"alerts": ["collapse"]},
    ],
)  # fmt: skip
def test_invalid_option_fails_at_once_and_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options)).removesuffix("s")):
        GeomCallback(**options)
