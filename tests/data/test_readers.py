import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from compression import zstd
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from geomcallback import TextError
from geomcallback.data import json_reader
from geomcallback.data.documents import DocumentReader
from geomcallback.data.sources import resolve_text_paths
from tests.data.helpers import IDS, PROSE, read_ids

TEXT_ROWS = [{"id": index, "text": text, "tokens": 7} for index, text in enumerate(PROSE)]
ID_ROWS = [{"input_ids": IDS[:300], "name": "a"}, {"input_ids": IDS[300:], "name": "b"}]


def dump_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def dump_csv(rows, delimiter=","):
    writer = csv.DictWriter(buffer := io.StringIO(), rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue().encode("utf-8-sig")


def dump_table(rows, open_writer, **options):
    table, buffer = pa.Table.from_pylist(rows), io.BytesIO()
    with open_writer(buffer, table.schema, **options) as writer:
        for batch in table.to_batches(1):
            writer.write(batch)
    return buffer.getvalue()


def dump_array(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


WRITERS = {
    "val.jsonl": dump_json_lines,
    "val.jsonl-00000-of-00008": dump_json_lines,
    "val.jsonl.gz": lambda rows: gzip.compress(dump_json_lines(rows)),
    "c4-val.00000-of-00008.json.gz": lambda rows: gzip.compress(dump_json_lines(rows)),
    "val.jsonl.zst": lambda rows: b"".join(zstd.compress(dump_json_lines([row])) for row in rows),
    "val.ndjson.bz2": lambda rows: bz2.compress(dump_json_lines(rows)),
    "VAL.JSONL.XZ": lambda rows: lzma.compress(dump_json_lines(rows)),
    "array.json": lambda rows: json.dumps(rows).encode(),
    "indented.json": lambda rows: json.dumps(rows, indent=2).encode("utf-8-sig"),
    "comma.csv": dump_csv,
    "upper.csv": lambda rows: dump_csv([{key.upper(): value for key, value in row.items()} for row in rows]),
    "semicolon.csv": lambda rows: dump_csv(rows, ";"),
    "tab.tsv.gz": lambda rows: gzip.compress(dump_csv(rows, "\t")),
    "val.parquet": lambda rows: dump_table(rows, parquet.ParquetWriter),
    "file.arrow": lambda rows: dump_table(rows, pa.ipc.new_file, options=pa.ipc.IpcWriteOptions(compression="zstd")),
    "stream.arrow": lambda rows: dump_table(rows, pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_documents(tmp_path, name):
    short_rows = [{"text": text} for text in ["", *PROSE[0].split("\n\n")[:12]]]
    for rows in (TEXT_ROWS, ID_ROWS, short_rows):
        (tmp_path / name).write_bytes(WRITERS[name](rows))
        assert read_ids(tmp_path / name) == read_ids([row.get("text", row.get("input_ids")) for row in rows])


@pytest.mark.parametrize(
    ("name", "content", "token_dtype"),
    [
        ("flat.npy", dump_array(np.array(IDS, ">i4")), None),
        ("rows.npy", dump_array(np.array(IDS).reshape(2, 300)), None),
        ("val.bin", np.array(IDS, np.uint16).tobytes(), "uint16"),
        ("headerless.npy", np.array(IDS, np.uint32).tobytes(), "uint32"),
        ("lists.jsonl", dump_json_lines([IDS[:300], IDS[300:]]), None),
        ("lists.json", json.dumps([IDS[:300], IDS[300:]], indent=1).encode(), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_token_files_give_the_same_documents(tmp_path, name, content, token_dtype):
    (tmp_path / name).write_bytes(content)
    assert read_ids(tmp_path / name, token_dtype=token_dtype) == [IDS[:300], IDS[300:]]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda values: st.lists(values) | st.dictionaries(st.text(), values),
)


@given(st.lists(st.fixed_dictionaries({"text": JSON_VALUES}), max_size=5), st.integers(4, 40), st.booleans())
def test_json_reader_matches_standard_parser_at_any_block_length(tmp_path_factory, rows, block_length, as_array):
    path = tmp_path_factory.mktemp("json") / "rows.json"
    path.write_bytes(json.dumps(rows, indent=1).encode() if as_array else dump_json_lines(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "_BLOCK_LENGTH", block_length)
        assert [row for _, row in json_reader.read_json_rows(path, "utf-8")] == rows


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_line_ends_and_byte_order_marks_change_nothing(tmp_path, newline, encoding):
    (tmp_path / "texts/inner").mkdir(parents=True)
    (tmp_path / "texts/.DS_Store").write_bytes(b"\0\1")
    for name, text in zip(("a.txt", "b.md", "inner/c.TXT", "inner/d"), PROSE, strict=True):
        (tmp_path / "texts" / name).write_text(text, encoding, newline=newline)
    lines = "\n" + "\n \n".join(json.dumps({"id": 1, "body": text}) for text in PROSE) + "\n\n"
    (tmp_path / "texts.JSONL").write_text(lines, encoding, newline=newline)
    expected = read_ids(PROSE, 900)
    assert read_ids(tmp_path / "texts", 900) == read_ids(tmp_path / "texts.JSONL", 900, field="body") == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encoding_needs_the_option(tmp_path, encoding):
    (tmp_path / "old.txt").write_text("Caf\xe9. " + PROSE[0], encoding)
    with pytest.raises(TextError, match=r"old\.txt.*encoding option"):
        read_ids(tmp_path / "old.txt")
    assert read_ids(tmp_path / "old.txt", encoding=encoding) == read_ids(["Caf\xe9. " + PROSE[0]])


def build_expanding_parquet():
    return dump_table([{"text": "a" * 2**26}], parquet.ParquetWriter, compression="zstd", write_statistics=False)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \n", r"a\.txt is empty"),
        ("a.txt", b"PK\3\4\0\0", "binary"),
        ("a.txt", b"Hello.", r"a\.txt is too short: \d tokens"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("part-00000", b'{"text": "secret"}', "add .jsonl"),
        ("a.tar.gz", b"", "is an archive"),
        ("a.jsonl", b"\n\n", "is empty"),
        ("a.jsonl", b'{"text": "a"}\n{"text": secret\n', "line 2 is not JSON"),
        ("a.jsonl", b'{"body": "secret"}', r"line 1: no field 'text' among \['body'\]"),
        ("a.jsonl", b'{"text": 1.5}', "line 1: expected text"),
        ("a.jsonl", b'{"input_ids": "secret"}', "'input_ids' must hold a list"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "secret"}]}', "chat_template"),
        ("a.jsonl", b'{"a":' * 101 + b"1" + b"}" * 101, "limit of 100 levels"),
        ("a.json", b"[" * 10**6, "limit of 100 levels"),
        ("a.json", b'[{"text": "secret"} {"text": "b"}]', "expected ','"),
        ("a.json", b'[{"text": "secret"},', "not JSON"),
        ("a.jsonl.gz", b"secret", "not gzip-compressed"),
        ("a.jsonl.zst", zstd.compress(dump_json_lines(TEXT_ROWS))[:99], "is truncated"),
        ("a.jsonl.zst", lambda: zstd.compress(b'{"text": "' + b"a" * 2**27), "limit of"),
        ("a.jsonl.zst", lambda: zstd.compress((b'{"text": "' + b" " * 2**20 + b'"}') * 80), "is 200 to 1"),
        ("a.jsonl", lambda: b'{"text": ""}\n' * 100_001, "100,000 consecutive empty rows"),
        ("a.csv", b"It was a secret, he said.\nAnd so on\n", "first row must be its header"),
        ("a.csv", b"id,text\n1,a secret, unquoted\n", "line 2 has 3 cells where the header has 2"),
        ("a.csv", b'text\n"secret', "line 2 is not CSV"),
        ("a.csv", b"text,text\na,b\n", "2 columns named 'text'"),
        ("a.parquet", b"secret", "not Parquet"),
        ("a.parquet", build_expanding_parquet, "is 200 to 1"),
        ("a.parquet.gz", b"", "decompress it"),
        ("a.arrow", b"secret", "not Arrow"),
        ("a.bin", b"ab", "token_dtype .* must be one of"),
        ("a.npy", dump_array(np.zeros(300)), "must hold integers"),
        ("a.npy", dump_array(np.array([{}])), "Python objects"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_error_names_cause_and_quotes_no_text(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content() if callable(content) else content)
    with pytest.raises(TextError, match=cause) as caught:
        read_ids(tmp_path / name)
    assert "secret" not in str(caught.value)


def test_wrong_token_dtype_is_refused(tmp_path):
    np.array(IDS[:301], np.uint32).tofile(tmp_path / "a.bin")
    for token_dtype, cause in (("uint16", "dtype is wider"), ("int64", "multiple of 8")):
        with pytest.raises(TextError, match=cause):
            read_ids(tmp_path / "a.bin", token_dtype=token_dtype)


@pytest.mark.parametrize("name", ["huge.txt", "val.jsonl", "val.jsonl.gz", "array.json", "comma.csv"])
def test_huge_file_is_read_only_as_far_as_needed(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.write(WRITERS.get(name, dump_json_lines)(TEXT_ROWS * 5))
        file.truncate(5 * 2**30)  # sparse; the remainder would be refused as binary
    read_ids(PROSE)
    tracemalloc.start()
    (ids,) = read_ids(tmp_path / name, documents=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(ids) == 300 and peak < 2**24


def test_csv_reader_takes_long_cells_and_restores_field_limit(tmp_path):
    limit = csv.field_size_limit()
    (tmp_path / "a.csv").write_bytes(dump_csv([{"text": PROSE[0] * 20}]))
    assert read_ids(tmp_path / "a.csv") == read_ids(PROSE[:1]) and csv.field_size_limit() == limit


def test_datasets_in_memory_streamed_and_on_disk_agree(tmp_path):
    dataset = datasets.Dataset.from_dict({"text": [PROSE[0], "", None, *PROSE[1:]]})
    dataset.save_to_disk(tmp_path)
    assert read_ids(dataset) == read_ids(dataset.to_iterable_dataset()) == read_ids(tmp_path) == read_ids(PROSE)


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in ("README.md", "LICENSE", "LICENSE-MIT", "dataset_infos.json", "prepare.py", "data/_SUCCESS"):
        Path(name).write_text(PROSE[3])
    paths = [f"data/val-{index:05}-of-00004.jsonl" for index in range(4)]
    for path, row in zip(paths, TEXT_ROWS, strict=True):
        Path(path).write_bytes(dump_json_lines([row]))
    return paths


def test_directories_lists_and_patterns_select_only_data(shards):
    bare_strings = map(resolve_text_paths, (".", "data/*", "**/val-*"))
    for texts in (shards, ["data/*[01]-of*", Path("data/*[23]-of*")], *bare_strings):
        assert read_ids(texts) == read_ids(PROSE)
    assert read_ids(["README.md"]) == read_ids(PROSE[3:])


def test_strings_are_paths_only_if_all_exist(shards):
    assert read_ids([PROSE[1], shards[0]]) == read_ids(PROSE[1:2])
    with pytest.raises(TextError, match=r"no such file or directory: absent\.txt"):
        read_ids([*shards, "absent.txt"])
    with pytest.raises(TextError, match="a string of 17 characters"):
        resolve_text_paths("A private remark.")


def test_directory_with_training_split_is_refused(shards):
    Path("data/train.jsonl").write_bytes(dump_json_lines(TEXT_ROWS))
    with pytest.raises(TextError, match="holds a training split and a held-out split"):
        read_ids(Path())


def test_escape_codes_in_file_names_are_escaped(tmp_path):
    path = tmp_path / "\x1b[2Ja.jsonl"
    path.write_bytes(dump_json_lines(ID_ROWS) + b"!")
    documents = DocumentReader(tokenizer=None, tokens=300).read(tmp_path)
    assert next(documents).source == rf"{tmp_path}/\x1b[2Ja.jsonl, line 1"
    with pytest.raises(TextError, match=r"\\x1b\[2Ja"):
        list(documents)
