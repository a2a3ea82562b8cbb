"""A document with everything about it that cannot change between probes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from geomcallback.data.documents import Document
from geomcallback.data.tokenizer import Tokenizer, format_token_ids
from geomcallback.geometry.entropy import ByteEntropy, byte_entropy
from geomcallback.geometry.recurrences import Decode
from geomcallback.probe.windows import find_first_occurrences

NGRAM_LENGTH = 16


@dataclass(frozen=True, eq=False)
class ProbeDocument:
    document: Document
    index: int = 0  # among all of a probe's documents
    set_name: str = ""
    span: int = 2**62  # the document's tokens in one window: the context length, less any BOS token
    tokenizer: Tokenizer | None = None
    has_ids: bool = True  # False if `ids` are placeholders

    @property
    def ids(self) -> np.ndarray:
        return self.document.ids

    @property
    def decode(self) -> Decode:
        return self.tokenizer.decode if self.tokenizer else format_token_ids

    @cached_property
    def distinct_positions(self) -> np.ndarray:
        """The positions whose window has not occurred earlier."""
        return find_first_occurrences(self.ids, self.span)

    @cached_property
    def repeated_ngram_fraction(self) -> float:
        """The fraction of positions whose last `NGRAM_LENGTH` tokens have occurred earlier."""
        return 1 - len(find_first_occurrences(self.ids, NGRAM_LENGTH)) / len(self.ids)

    @cached_property
    def byte_entropy(self) -> ByteEntropy | None:
        return byte_entropy(self.decode(self.ids)) if self.tokenizer else None


def prepare_documents(
    sets: Mapping[str, Sequence[Document]], tokenizer: Tokenizer | None, context_length: int
) -> list[ProbeDocument]:
    """Return the documents of all `sets`, indexed in order."""
    span = context_length - (tokenizer is not None and tokenizer.bos is not None)
    named = ((name, document) for name, documents in sets.items() for document in documents)
    return [ProbeDocument(document, index, name, span, tokenizer) for index, (name, document) in enumerate(named)]


def interleave_sets(documents: Sequence[ProbeDocument]) -> Iterator[ProbeDocument]:
    """Yield the first document of each set, then the second, and so on, so that a budget is shared between sets."""
    first_indices = {document.set_name: document.index for document in reversed(documents)}
    return iter(sorted(documents, key=lambda document: document.index - first_indices[document.set_name]))
