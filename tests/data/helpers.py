"""The texts and the reader that the data tests share."""

from geomcallback.data.documents import BUILTIN_TEXT_DIRECTORY, DocumentReader
from geomcallback.data.tokenizer import Tokenizer
from tests.models import build_small_tokenizer, generate_markov_ids

PROSE = [path.read_text() for path in sorted(BUILTIN_TEXT_DIRECTORY.iterdir())[:4]]
IDS = generate_markov_ids(600)


def read_ids(texts, tokens=300, tokenizer=True, **options):
    """Return the ids of each document. `tokenizer` is True for the small one, False for none, or any other."""
    tokenizer = build_small_tokenizer(bos=True) if tokenizer is True else tokenizer or None
    reader = DocumentReader(tokenizer=Tokenizer.from_candidates(tokenizer), tokens=tokens, **options)
    return [document.ids.tolist() for document in reader.read(texts)]
