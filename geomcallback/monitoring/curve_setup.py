"""Decides a run's protocol, and whether a resumed run continues its curve."""

import logging
import os
import uuid
from dataclasses import dataclass, field

from geomcallback.config import MonitorConfig
from geomcallback.data.documents import DocumentReader
from geomcallback.data.tokenizer import Tokenizer
from geomcallback.history.records import Header, MeasurementProtocol
from geomcallback.history.run_history import RunHistory
from geomcallback.history.state import SavedState
from geomcallback.history.store import find_curves, select_live_curves
from geomcallback.models.language_model import ModelInfo
from geomcallback.monitoring.context import TrainerContext
from geomcallback.monitoring.documents import DocumentSelector, DocumentSets
from geomcallback.planning.protocols import PROTOCOL_SIZES, ProbeSize

logger = logging.getLogger("geomcallback")
_SOURCE_NAMES = {"texts": "the given texts", "evaluation": "its evaluation data", "builtin": "the built-in prose"}


@dataclass(frozen=True)
class CurveSetup:
    """The documents to measure, their curve so far, and the lines of each curve from before a change of protocol."""

    documents: DocumentSets
    run_history: RunHistory
    earlier_curves: list[list[str]] = field(default_factory=list)


def read_reference_protocol(protocol: str | os.PathLike[str] | None) -> MeasurementProtocol | None:
    """Return the latest protocol of the run that the `protocol` option names, or None if it names no run.

    Raises:
        ValueError: `protocol` is neither a protocol's name nor a directory with a history.
    """
    if protocol is None or protocol in PROTOCOL_SIZES:
        return None
    if not (curves := select_live_curves(find_curves(os.fspath(protocol)))):
        raise ValueError(
            f"protocol must be one of {list(PROTOCOL_SIZES)}, or a run's directory with a history, "
            f"got {os.fspath(protocol)!r}"
        )
    return list(curves.values())[-1].header.protocol


def set_up_curve(
    config: MonitorConfig,
    context: TrainerContext,
    model: ModelInfo,
    tokenizer: Tokenizer | None,
    saved: SavedState | None,
) -> CurveSetup:
    """Choose the documents, and continue the curve of `saved` if they and the context are its own.

    Raises:
        TextError: There is no usable text.
    """
    old_history = saved.parse_history(config.log_text) if saved else None
    stored = old_history.header.protocol if old_history else None
    reference = read_reference_protocol(config.protocol)
    name, requested = _get_requested_size(config, context, reference, stored)
    context_length = min(filter(None, (requested.context_length, context.run.sequence_length, model.max_length)))
    # The training length can differ on a resume, as under a length warm-up.
    if stored and (
        requested.context_length == stored.requested_context
        or context_length <= stored.context <= requested.context_length
    ):
        context_length = min(stored.context, model.max_length or stored.context)
    size = ProbeSize(requested.document_count, requested.document_length, context_length)
    reader = DocumentReader(
        tokenizer=tokenizer,
        tokens=size.document_length,
        field=config.field,
        encoding=config.encoding,
        pad=model.pad_token_id,
        token_dtype=config.token_dtype,
    )
    selector = DocumentSelector(texts=config.texts, evaluation=context.evaluation, reader=reader, size=size)
    earlier_curves = saved.redact(config.log_text).earlier_curves if saved else []
    if saved and saved.version_1_documents and old_history and config.texts is None and size == _get_size(stored):
        return CurveSetup(selector.decode_version_1(saved.version_1_documents), old_history, earlier_curves)
    documents = selector.select(reference or stored, may_use_builtin=reference is not None)
    protocol = MeasurementProtocol(
        documents=size.document_count,
        tokens=size.document_length,
        context=size.context_length,
        digest=documents.digest,
        lengths=tuple(len(document.ids) for document in documents.documents),
        joined=any(document.joined for document in documents.documents),
        name=name,
        source=documents.source,
        requested_context=requested.context_length,
    )
    if reference and not protocol.matches(reference):
        logger.warning(
            "this is another curve than that of %s, and their values cannot be compared: %s",
            config.protocol,
            _describe_difference(reference, protocol),
        )
    if old_history and stored:
        if protocol.matches(stored):
            return CurveSetup(documents, old_history, earlier_curves)
        logger.warning(
            "the protocol changed on resume, so the old curve is kept and a new one begins: %s",
            _describe_difference(stored, protocol),
        )
        earlier_curves.append(old_history.lines)
    header = Header(curve=context.curve_name or uuid.uuid4().hex, protocol=protocol, vocabulary=model.vocab_size)
    return CurveSetup(documents, RunHistory(header, log_text=config.log_text), earlier_curves)


def _get_size(protocol: MeasurementProtocol | None) -> ProbeSize | None:
    return ProbeSize(protocol.documents, protocol.tokens, protocol.context) if protocol else None


def _get_requested_size(
    config: MonitorConfig,
    context: TrainerContext,
    reference: MeasurementProtocol | None,
    stored: MeasurementProtocol | None,
) -> tuple[str | None, ProbeSize]:
    """The protocol's name and uncapped sizes: explicit options first, then the stored protocol, then the default."""
    inherited = reference or (stored if config.protocol is None else None)
    name: str | None = str(config.protocol or context.run.default_protocol_name)
    if inherited:
        name, base = inherited.name, ProbeSize(inherited.documents, inherited.tokens, inherited.context)
    elif config.protocol is None and context.default_size:
        name, base = None, context.default_size
    else:
        base = PROTOCOL_SIZES[str(name)]
    min_context = 0 if config.stride == "auto" else 2 * int(config.stride)
    return name, ProbeSize(
        config.documents or base.document_count,
        config.tokens or base.document_length,
        config.context or max(base.context_length, min_context),
    )


def _describe_difference(old: MeasurementProtocol, new: MeasurementProtocol) -> str:
    differences = [
        f"{name} is {getattr(new, name)} and was {getattr(old, name)}"
        for name in ("documents", "tokens", "context")
        if getattr(new, name) != getattr(old, name)
    ]
    if old.digest != new.digest and (old.documents, old.tokens) == (new.documents, new.tokens):
        old_source, new_source = (_SOURCE_NAMES.get(str(protocol.source), "its texts") for protocol in (old, new))
        differences.append(
            f"the token ids differ, as the texts or the tokenizer do: the earlier curve measured {old_source}, "
            f"and this one measures {new_source}"
        )
    return f"{'; '.join(differences)}. Earlier: {old}. Now: {new}"
