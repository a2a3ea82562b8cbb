"""Converts rows to token ids, and cuts and joins them into documents."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from geomcallback.data import content, sources
from geomcallback.data.isolation import IsolatedState
from geomcallback.data.loaders import get_dataset, iter_rows
from geomcallback.data.readers import TextSource, TokenStream, read_file_rows
from geomcallback.data.rows import Collator, EvaluationData, get_collator
from geomcallback.data.tokenizer import Tokenizer
from geomcallback.errors import TextError

logger = logging.getLogger("geomcallback")

BUILTIN_TEXT_DIRECTORY = Path(__file__).parent / "prose"
MIN_UNJOINED_LENGTH = 256
DEFAULT_DOCUMENT_LIMIT = 64  # for tables, data sets and token files, which can hold millions
MAX_EMPTY_ROW_COUNT = 100_000
_MAX_CHARACTERS_PER_TOKEN = 256


@dataclass(frozen=True)
class Document:
    """Token ids to measure.

    Attributes:
        ids: The ids, without a leading BOS token.
        source: The file, line or row where they start. It never quotes the text.
        joined: Whether they come from several records, which gives another trajectory than one long text.
    """

    ids: np.ndarray = field(repr=False)
    source: str
    joined: bool = False


@dataclass(frozen=True, repr=False)
class _Record:
    ids: np.ndarray
    source: str
    is_unbounded: bool = False  # from a source to which `DEFAULT_DOCUMENT_LIMIT` applies
    is_text: bool = False  # needs a line break after the previous record
    is_always_joined: bool = False


@dataclass(frozen=True, repr=False)
class _CollatedRow:
    items: list[str | content.Conversation | np.ndarray]


@dataclass(frozen=True)
class DocumentReader:
    """Reads every kind of `texts`. `docs/texts.md` describes them, and `ProbeConfig` the options.

    Attributes:
        pad: The model's pad id, for a tokenizer that has none.
    """

    tokenizer: Tokenizer | None
    tokens: int
    documents: int | None = None
    field: str | None = None
    encoding: str = "utf-8"
    pad: int | None = None
    token_dtype: str | None = None

    def read(self, texts: object) -> Iterator[Document]:
        """Yield documents in order, reading no further than they need and changing no state of `texts`.

        Raises:
            TextError: `texts` cannot be read, or is too short for one document.
        """
        data, collate = (texts.rows, texts.collate) if isinstance(texts, EvaluationData) else (texts, None)
        collate = get_collator(data, collate)
        records = self._read_records(data, collate, isinstance(texts, EvaluationData))
        documents = IsolatedState(get_dataset(data), collate, data).iterate(self._assemble_documents(records))
        for count, (document, is_unbounded) in enumerate(documents, 1):
            yield document
            if count == self.documents:
                return
            if self.documents is None and is_unbounded and count >= DEFAULT_DOCUMENT_LIMIT:
                logger.warning("measuring only the first %d documents; set documents to change that", count)
                return

    def _assemble_documents(self, records: Iterable[_Record]) -> Iterator[tuple[Document, bool]]:
        min_length = min(MIN_UNJOINED_LENGTH, self.tokens)
        parts: list[np.ndarray] = []
        length, first_source, has_document, empty_count = 0, "", False, 0
        for record in records:
            empty_count = 0 if len(record.ids) else empty_count + 1
            if empty_count > MAX_EMPTY_ROW_COUNT:
                raise TextError(f"{record.source} is past the limit of {MAX_EMPTY_ROW_COUNT:,} consecutive empty rows")
            if len(record.ids) >= min_length and not record.is_always_joined:
                has_document = True
                yield Document(record.ids[: self.tokens], record.source), record.is_unbounded
            elif len(record.ids):
                if not parts:
                    first_source = record.source
                elif record.is_text:
                    parts.append(self._get_tokenizer().encode("\n"))
                    length += len(parts[-1])
                parts.append(record.ids)
                length += len(record.ids)
            while length >= self.tokens:
                ids, has_document = np.concatenate(parts) if len(parts) > 1 else parts[0], True
                yield Document(ids[: self.tokens], first_source, len(parts) > 1), record.is_unbounded
                remainder = ids[self.tokens :]
                parts, length, first_source = [remainder] if len(remainder) else [], len(remainder), record.source
        if length >= min_length:
            yield Document(np.concatenate(parts), first_source, len(parts) > 1), False
        elif not has_document:
            cause = f"{first_source} is too short: {length} tokens" if length else "the texts are empty"
            raise TextError(f"{cause}, where a document needs at least {min_length} tokens")
        elif length and not record.is_unbounded:
            logger.warning("skipped %s: %d tokens, where a document needs %d", first_source, length, min_length)

    def _read_records(self, texts: object, collate: Collator | None, is_evaluation: bool) -> Iterator[_Record]:
        previous_ids = np.empty(0, dtype=np.int64)
        for source, row, is_unbounded in self._iter_labelled_rows(texts, is_evaluation):
            row = self._collate_if_raw(row, collate)
            if not is_evaluation or isinstance(row, TokenStream):
                yield from self._convert_row(row, source, is_unbounded)
                continue
            for record in self._convert_row(row, source, True, is_always_joined=True):
                yield replace(record, ids=content.strip_padding_and_overlap(record.ids, previous_ids))
                previous_ids = record.ids if len(record.ids) else previous_ids

    def _iter_labelled_rows(self, texts: object, is_evaluation: bool) -> Iterator[tuple[str, object, bool]]:
        """Yield each row with its source, and whether `DEFAULT_DOCUMENT_LIMIT` applies to it."""
        is_memory_mapped = isinstance(texts, np.memmap)
        if _is_flat_sequence(texts) and (self.documents or is_memory_mapped):
            yield "the text", TokenStream(content.to_id_array(texts)), True
        elif isinstance(texts, str) or _is_flat_sequence(texts) or content.is_conversation(texts):
            yield "the text", texts, False
        else:
            texts = [texts] if isinstance(texts, os.PathLike) else texts
            is_unbounded = is_memory_mapped or not isinstance(texts, (list, tuple, np.ndarray, torch.Tensor))
            are_paths = isinstance(texts, (list, tuple)) and sources.are_paths(texts)
            # A caller's own iterator is consumed, but never a trainer's.
            rows = texts if isinstance(texts, Iterator) and not is_evaluation else iter_rows(texts)
            for index, row in enumerate(rows):
                if not (are_paths or isinstance(row, os.PathLike)):
                    yield f"{'evaluation row' if is_evaluation else 'text'} {index}", row, is_unbounded
                    continue
                for file in sources.list_files(row):  # type: ignore[arg-type]
                    for source, file_row in read_file_rows(file, self.field, self.encoding, self.token_dtype):
                        yield source, file_row, not isinstance(file_row, TextSource)

    def _collate_if_raw(self, row: object, collate: Collator | None) -> object:
        """Return `row`, or its batch if the collator is what tokenizes it or applies the chat template."""
        if collate is None or isinstance(row, (TextSource, TokenStream)):
            return row
        readable_types = (np.ndarray, str) if self.tokenizer else (np.ndarray,)
        with suppress(TextError):
            if all(isinstance(item, readable_types) for item in content.extract_row_content(row, self.field)):
                return row
        with suppress(Exception):
            return _CollatedRow(list(content.extract_row_content(collate([row]), None)))
        return row  # converting it reports the cause

    def _convert_row(
        self, row: object, source: str, is_unbounded: bool, is_always_joined: bool = False
    ) -> Iterator[_Record]:
        if isinstance(row, TokenStream):
            for index, ids in enumerate(self._cut_ids(row.ids)):
                yield _Record(ids, f"{source}, part {index}" if index else source, is_unbounded)
            return
        record = _Record(np.empty(0, dtype=np.int64), source, is_unbounded, is_always_joined=is_always_joined)
        if isinstance(row, TextSource):
            yield replace(record, ids=self._encode_prefix(row.read_prefix), is_text=True)
            return
        try:
            for item in row.items if isinstance(row, _CollatedRow) else content.extract_row_content(row, self.field):
                if isinstance(item, np.ndarray):
                    parts = islice(self._cut_ids(item), None if is_always_joined else 1)
                    yield replace(record, ids=np.concatenate([record.ids, *parts]))
                elif isinstance(item, content.Conversation):
                    yield replace(record, ids=self._encode_text(self._get_tokenizer().render_conversation(item), True))
                else:
                    yield replace(record, ids=self._encode_text(item), is_text=True) if item.strip() else record
        except TextError as error:
            raise TextError(f"{source}: {error}") from error.__cause__

    def _cut_ids(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        """Yield consecutive parts of `tokens` ids, without pad tokens and the leading BOS, in constant memory."""
        tokenizer = self.tokenizer
        # A config's pad id may be an ordinary token too, so as with an end-of-text token only runs are removed.
        pad, eos = (tokenizer.pad, tokenizer.eos) if tokenizer and tokenizer.pad is not None else (self.pad, self.pad)
        bos = tokenizer.bos if tokenizer else None
        buffer, block_length = np.empty(0, dtype=np.int64), max(self.tokens, 2**14)
        for start in range(0, len(ids), block_length):
            margin = min(start, 1)  # whether a pad token is in a run depends on both of its neighbours
            block = np.asarray(ids[start - margin : start + block_length + 1]).astype(np.int64)
            inner = slice(margin, margin + block_length)
            buffer = np.concatenate([buffer, block[inner][~content.find_padding(block, pad, eos)[inner]]])
            if bos is not None and len(buffer):
                buffer, bos = buffer[int(buffer[0] == bos) :], None
            while len(buffer) >= self.tokens:
                yield buffer[: self.tokens]
                buffer = buffer[self.tokens :]
        if len(buffer):
            yield buffer

    def _encode_text(self, text: str, may_start_with_bos: bool = False) -> np.ndarray:
        return self._encode_prefix(lambda length: text[:length], may_start_with_bos)

    def _encode_prefix(self, read_prefix: Callable[[int], str], may_start_with_bos: bool = False) -> np.ndarray:
        length = 6 * self.tokens + 256
        while True:
            text, tokenizer = read_prefix(length), self._get_tokenizer()
            ids = tokenizer.encode(text)
            # Cutting the text can change its last tokens, so some must remain after the document.
            if len(text) < length or len(ids) >= self.tokens + 32:
                return ids[int(may_start_with_bos and len(ids) > 0 and ids[0] == tokenizer.bos) :][: self.tokens]
            if length > _MAX_CHARACTERS_PER_TOKEN * self.tokens:
                raise TextError(
                    f"{length:,} characters gave {len(ids)} tokens; "
                    f"the limit is {_MAX_CHARACTERS_PER_TOKEN} characters a token"
                )
            length *= 2

    def _get_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise TextError("text needs a tokenizer: pass tokenizer=... (or --tokenizer), or give token ids")
        return self.tokenizer


def _is_flat_sequence(texts: object) -> bool:
    if isinstance(texts, (np.ndarray, torch.Tensor)):
        return texts.ndim == 1 and not (len(texts) and isinstance(texts[0], (str, dict, list, np.ndarray)))
    return isinstance(texts, (list, tuple)) and bool(texts) and isinstance(texts[0], (int, np.integer))
