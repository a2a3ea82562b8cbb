"""Chooses the documents of a curve, and identifies them without storing them."""

import base64
import hashlib
import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import PurePath

import numpy as np

from geomcallback.config import get_named_sets
from geomcallback.data.documents import BUILTIN_TEXT_DIRECTORY, Document, DocumentReader
from geomcallback.data.rows import EvaluationData
from geomcallback.errors import TextError, format_error
from geomcallback.geometry.dimension import MIN_STATE_COUNT
from geomcallback.history.records import MeasurementProtocol, TextSource
from geomcallback.history.schema import JsonObject
from geomcallback.planning.protocols import ProbeSize
from geomcallback.probe.windows import find_first_occurrences

logger = logging.getLogger("geomcallback")


@dataclass(frozen=True)
class DocumentSets:
    """The documents by set name, where they came from, and the token that starts each window."""

    sets: Mapping[str, list[Document]]
    source: TextSource
    bos: int | None

    @property
    def documents(self) -> list[Document]:
        """The documents of all sets, in order."""
        return [document for part in self.sets.values() for document in part]

    @property
    def digest(self) -> str:
        """A hash of all token ids. Its input is part of the stored format."""
        ids = [(name, [document.ids.tolist() for document in part]) for name, part in self.sets.items()]
        return hashlib.sha256(repr([self.bos, ids]).encode()).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class DocumentSelector:
    """Reads the user's `texts`; or else the trainer's `evaluation` data; or else the built-in prose."""

    texts: object
    evaluation: object
    reader: DocumentReader
    size: ProbeSize

    def select(self, reference: MeasurementProtocol | None, may_use_builtin: bool = False) -> DocumentSets:
        """Return the documents. If some way of reading the texts gives those of `reference`, return these.

        Raises:
            TextError: There is no usable text.
        """
        if may_use_builtin and self.texts is None and reference and reference.source == "builtin":
            return replace(self, evaluation=None).select(reference)
        selected = self._read_default()
        if reference is None or (reference.documents, reference.tokens) != self._get_shape():
            return selected
        variants = self._iter_variants(selected, reference.lengths)
        return next((variant for variant in variants if variant.digest == reference.digest), selected)

    def decode_version_1(self, stored: Sequence[JsonObject]) -> DocumentSets:
        """Return the documents whose ids a version-1 checkpoint holds."""
        sets: dict[str, list[Document]] = {}
        for item in stored:
            ids = np.frombuffer(zlib.decompress(base64.b64decode(item["ids"])), dtype="<i4").astype(np.int64)
            sets.setdefault(item["set"], []).append(Document(ids, item["source"], item["joined"]))
        is_builtin = PurePath(stored[0]["source"]).parts[-4:-1] == ("geomcallback", "texts", "prose")
        return DocumentSets(sets, "builtin" if is_builtin else "evaluation", self._get_bos())

    def _get_shape(self) -> tuple[int, int]:
        return self.size.document_count, self.size.document_length

    def _get_bos(self) -> int | None:
        return self.reader.tokenizer.bos if self.reader.tokenizer else None

    def _iter_variants(self, selected: DocumentSets, lengths: Sequence[int]) -> Iterator[DocumentSets]:
        yield selected
        if list(selected.sets) == [""]:  # the texts may have grown at their ends
            pairs = zip(selected.documents, lengths, strict=False)
            yield replace(selected, sets={"": [replace(document, ids=document.ids[:n]) for document, n in pairs]})
        if self.texts is not None:  # a live run joins the rows of its evaluation data
            joined = {name: EvaluationData(texts) for name, texts in get_named_sets(self.texts).items()}
            with suppress(TextError):
                yield self._read(joined.get("", joined), "texts")

    def _read_default(self) -> DocumentSets:
        if self.texts is not None:
            return self._read(self.texts, "texts")
        reason = "there is no evaluation data"
        if self.evaluation is not None:
            try:
                return self._read(self.evaluation, "evaluation")
            except TextError as error:
                reason = f"the evaluation data cannot be used ({format_error(error)})"
        if self.reader.tokenizer is None:
            raise TextError(
                f"there is no text to measure: {reason}, and no tokenizer for the built-in prose. "
                "Pass tokenizer=..., or texts=... as lists of token ids"
            )
        if self.evaluation is not None:
            logger.warning("measuring the built-in prose, because %s", reason)
        return self._read(BUILTIN_TEXT_DIRECTORY, "builtin")

    def _read(self, texts: object, source: TextSource) -> DocumentSets:
        sets, count, context_length = {}, self.size.document_count, self.size.context_length
        for name, part in get_named_sets(texts).items():
            # A document that repeats itself throughout would have no fit at any probe.
            candidates = replace(self.reader, documents=4 * count).read(part)
            usable = (d for d in candidates if len(find_first_occurrences(d.ids, context_length)) >= MIN_STATE_COUNT)
            sets[name] = list(islice(usable, count))
            if not sets[name]:
                raise TextError(
                    f"the texts have fewer than {MIN_STATE_COUNT} distinct windows of {context_length} tokens"
                )
        return DocumentSets(sets, source, self._get_bos())
