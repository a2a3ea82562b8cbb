"""The stored form of each record: strict JSON, in which NaN is null. `docs/formats.md` describes it.

Every stored key is named here, so a new or renamed attribute cannot change users' files by accident.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from geomcallback.geometry.records import CorrelationIntegral, Excerpt, Recurrence
from geomcallback.history.records import Alert, Failure, Header, HealthRecord, MeasurementProtocol, ProbeRecord, Stage

type JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Codec:
    """Converts a value to its JSON form and back."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _make_optional(codec: Codec) -> Codec:
    return Codec(*(lambda x, f=f: None if x is None else f(x) for f in (codec.encode, codec.decode)))


def _make_tuple(codec: Codec) -> Codec:
    return Codec(lambda values: list(map(codec.encode, values)), lambda values: tuple(map(codec.decode, values)))


def _make_record(record_class: type, **codecs: Codec) -> Codec:
    return Codec(
        lambda record: {key: codec.encode(getattr(record, key)) for key, codec in codecs.items()},
        lambda stored: record_class(**{key: codec.decode(stored[key]) for key, codec in codecs.items()}),
    )


_INT, _STR, _BOOL = Codec(int, int), Codec(str, str), Codec(bool, bool)
_FLOAT = Codec(lambda x: float(x) if math.isfinite(x) else None, lambda x: math.nan if x is None else float(x))
_OPTIONAL_INT, _OPTIONAL_STR = _make_optional(_INT), _make_optional(_STR)
_INTS, _FLOATS = _make_tuple(_INT), _make_tuple(_FLOAT)
_EXCERPT = _make_record(Excerpt, position=_INT, before=_STR, after=_STR)
_PROTOCOL = _make_record(
    MeasurementProtocol,
    documents=_INT,
    tokens=_INT,
    context=_INT,
    digest=_STR,
    lengths=_INTS,
    joined=_BOOL,
    name=_OPTIONAL_STR,
    source=_OPTIONAL_STR,
    requested_context=_OPTIONAL_INT,
)
LINE_TYPES = {Header: "header", ProbeRecord: "probe", HealthRecord: "health", Alert: "alert", Failure: "failure"}
CODECS = {
    "header": _make_record(Header, curve=_STR, protocol=_PROTOCOL, vocabulary=_INT),
    "probe": _make_record(
        ProbeRecord,
        step=_INT,
        corr_dim=_FLOAT,
        corr_dim_stderr=_FLOAT,
        perplexity=_FLOAT,
        repetition_accuracy=_FLOAT,
        stage=Codec(str, Stage),
        guarded_loss=_FLOAT,
        document_dimensions=_FLOATS,
        document_losses=_FLOATS,
        measured_documents=_INTS,
        strides=_INTS,
        measures=Codec(dict, dict),
        integral=_make_optional(
            _make_record(CorrelationIntegral, radii=_FLOATS, shares=_FLOATS, fit_from=_FLOAT, fit_to=_FLOAT)
        ),
        recurrences=_make_tuple(_make_record(Recurrence, first=_EXCERPT, second=_EXCERPT, distance=_FLOAT)),
        samples=_make_tuple(_make_tuple(_STR)),
        problem=_OPTIONAL_STR,
        training_loss=_FLOAT,
        tokens_seen=_OPTIONAL_INT,
        alert_level=_INT,
        seconds=_FLOAT,
    ),
    "health": _make_record(
        HealthRecord,
        step=_INT,
        held_out_loss=_FLOAT,
        predictive_entropy=_FLOAT,
        max_attention_logit=_FLOAT,
        attention_layer=_OPTIONAL_INT,
        attention_entropy=_FLOAT,
        mean_logit=_FLOAT,
        logit_spacing=_FLOAT,
        causality_leak=_FLOAT,
        training_loss=_FLOAT,
        grad_norm=_FLOAT,
        is_scheduled=_BOOL,
        trigger=_OPTIONAL_STR,
        trigger_step=_OPTIONAL_INT,
        trigger_loss=_FLOAT,
        is_finite=_BOOL,
        forward_tokens=_INT,
        alert_level=_INT,
        seconds=_FLOAT,
    ),
    "alert": _make_record(
        Alert,
        kind=_STR,
        step=_INT,
        since=_INT,
        message=_STR,
        last_healthy_step=_OPTIONAL_INT,
        checkpoint=_OPTIONAL_STR,
        severity=_STR,
        action=_STR,
    ),
    "failure": _make_record(Failure, step=_INT, message=_STR),
}
