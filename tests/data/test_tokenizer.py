import copy
import json

import pyarrow as pa
import pytest
import tiktoken
from pyarrow import parquet

from geomcallback.data.rows import EvaluationData
from geomcallback.data.tokenizer import Tokenizer
from tests.data.helpers import IDS, PROSE, read_ids
from tests.models import build_small_tokenizer


@pytest.mark.parametrize("use_backend", [True, False])
def test_stored_truncation_and_padding_are_ignored_and_kept(use_backend):
    tokenizer = copy.deepcopy(build_small_tokenizer(bos=True))
    backend = tokenizer.backend_tokenizer
    backend.enable_truncation(64)
    backend.enable_padding(length=900)
    settings = backend.to_str()
    assert read_ids(PROSE, tokenizer=backend if use_backend else tokenizer) == read_ids(PROSE)
    assert backend.to_str() == settings


def build_tiktoken():
    ranks = {bytes([byte]): byte for byte in range(256)}
    return tiktoken.Encoding("bytes", pat_str=r"\s+|\S+", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 256})


def test_tiktoken_separator_becomes_its_id():
    assert Tokenizer(build_tiktoken()).encode("a<|endoftext|>b").tolist() == [97, 256, 98]


def test_vocabulary_size_is_read_from_each_library():
    tokenizers = (build_tiktoken(), build_small_tokenizer(), build_small_tokenizer().backend_tokenizer)
    assert [Tokenizer(tokenizer).size for tokenizer in tokenizers] == [257, 200, 200]


def test_decode_replaces_ids_past_the_vocabulary():
    assert Tokenizer(build_tiktoken()).decode([97, 98, 300, 99, 301]) == "ab\ufffdc\ufffd"


def test_decode_passes_tensor_where_list_fails():
    class TensorTokenizer:
        def encode(self, text):
            return list(text.encode())

        def decode(self, tensor):
            return bytes(tensor.tolist()).decode()

    assert Tokenizer(TensorTokenizer()).decode([97, 98]) == "ab"


def test_chat_rows_use_the_template_in_every_format(tmp_path):
    tokenizer = copy.deepcopy(build_small_tokenizer(bos=True))
    tokenizer.chat_template = "<s>{% for m in messages %}{{ m.name or m.role }}: {{ m.content }}\n{% endfor %}"
    conversations = [
        [{"role": "user", "content": text[:99], "name": "Ines"}, {"role": "assistant", "content": text}]
        for text in PROSE
    ]
    rows = [{"messages": messages} for messages in conversations]
    expected = [tokenizer.apply_chat_template(messages)["input_ids"][1:301] for messages in conversations]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "chat.parquet")
    (tmp_path / "bare.jsonl").write_text("\n".join(map(json.dumps, conversations)))
    for texts in (rows, conversations, tmp_path / "chat.parquet", tmp_path / "bare.jsonl", EvaluationData(rows)):
        assert read_ids(texts, tokenizer=tokenizer) == expected
    collated = EvaluationData(rows, lambda batch: {"input_ids": [IDS[:300]]})
    assert read_ids(collated, tokenizer=tokenizer) == [IDS[:300]] * 4
