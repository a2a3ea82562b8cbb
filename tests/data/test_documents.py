import hashlib
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from geomcallback import TextError
from geomcallback.data.documents import BUILTIN_TEXT_DIRECTORY
from geomcallback.data.rows import EvaluationData
from tests.data.helpers import IDS, PROSE, read_ids
from tests.models import build_small_tokenizer


def test_reader_takes_first_tokens_without_special_tokens():
    assert read_ids(PROSE) == [build_small_tokenizer().encode(text)[:300] for text in PROSE]


def test_builtin_texts_are_long_and_keep_their_prefixes():
    """Stored curves are matched by a digest of ids from the start of the first four files."""
    texts = [path.read_bytes() for path in sorted(BUILTIN_TEXT_DIRECTORY.iterdir())]
    assert len(texts) == 8 and min(len(text.split()) for text in texts) > 2048
    prefixes = b"".join(text[:size] for text, size in zip(texts, (7702, 7692, 7466, 7102), strict=False))
    assert hashlib.sha256(prefixes).hexdigest()[:16] == "2a9d43b2c640c8e5"


@given(st.lists(st.integers(1, 255), min_size=1, max_size=20))
def test_reader_joins_short_records_in_order(lengths):
    ids = list(range(3, 3 + sum(lengths) + 256))
    records = [part.tolist() for part in np.split(ids, np.cumsum([*lengths, 128]))]
    expected = [ids[start : start + 300] for start in range(0, len(ids) - 255, 300)]
    assert read_ids(records) == expected


def iter_padded_rows(pad, left=False):
    for start in range(0, 600, 60):
        row, mask = [1, *IDS[start : start + 60]], [1] * 61
        yield ([pad] * 9 + row, [0] * 9 + mask) if left else (row + [pad] * 9, mask + [0] * 9)


EVALUATION_ROWS = {
    "right": [{"input_ids": ids, "attention_mask": mask} for ids, mask in iter_padded_rows(77)],
    "left": [{"input_ids": ids, "attention_mask": mask} for ids, mask in iter_padded_rows(77, left=True)],
    "pad id": [{"input_ids": ids} for ids, _ in iter_padded_rows(0)],
    "labels": [{"input_ids": ids, "labels": [*ids[:61], *[-100] * 9]} for ids, _ in iter_padded_rows(2)],
    "unmarked": [(torch.tensor(ids), torch.tensor(ids)) for ids, _ in iter_padded_rows(2)],
    "sliding": [torch.tensor(IDS[start : start + 32]) for start in range(569)],
    "batched": [{"input_ids": torch.tensor(IDS).view(2, 300)}],
    "packed": [IDS],
    "flat": np.array(IDS),
}


@pytest.mark.parametrize("name", EVALUATION_ROWS)
def test_evaluation_rows_are_joined_without_padding(name):
    assert read_ids(EvaluationData(EVALUATION_ROWS[name]), documents=2) == [IDS[:300], IDS[300:]]


def test_evaluation_files_are_joined_as_rows_are(tmp_path):
    np.save(tmp_path / "rows.npy", np.array(IDS * 2).reshape(3, 400))
    assert read_ids(EvaluationData(tmp_path / "rows.npy")) == [IDS[:300], IDS[300:]] * 2


def test_reader_keeps_single_config_pad_id():
    ids = [*IDS[:100], 2, *IDS[100:270]]
    assert read_ids([[*ids, 2, 2, 2]], tokenizer=False, pad=2) == [ids]


def test_reader_removes_pad_run_across_block_boundary():
    ids = np.arange(3, 20_003)
    ids[2**14 - 1 : 2**14 + 1] = 2
    assert read_ids([ids], 20_000, tokenizer=False, pad=2) == [ids[ids != 2].tolist()]


def test_raw_rows_go_through_collator():
    rows = [{"start": start} for start in range(0, 600, 60)]

    def collate(batch):
        return {"input_ids": torch.tensor([IDS[row["start"] :][:60] for row in batch])}

    loader = torch.utils.data.DataLoader(rows, 4, collate_fn=collate)
    for data in (EvaluationData(rows, collate), EvaluationData(loader), loader):
        assert read_ids(data, tokenizer=False) == [IDS[:300], IDS[300:]]


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_flat_array_is_cut_into_requested_documents(convert):
    ids = list(range(3, 3003))
    assert read_ids(convert(ids), documents=4) == [ids[start : start + 300] for start in range(0, 1200, 300)]
    assert read_ids(convert(ids)) == [ids[:300]]


def test_memmap_is_read_in_constant_memory(tmp_path):
    ids = np.memmap(tmp_path / "val.bin", np.uint16, "w+", shape=2**30)  # sparse
    ids[:1200] = np.arange(3, 1203)
    expected = np.arange(3, 1203).reshape(4, 300).tolist()
    tracemalloc.start()
    for texts in (ids, EvaluationData(ids), tmp_path / "val.bin"):
        assert read_ids(texts, tokenizer=False, documents=4, token_dtype="uint16") == expected
    assert read_ids([ids], tokenizer=False) == expected[:1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


@pytest.mark.parametrize("extra", [{"tokens": 512}, {"tokens": ["a", "b"]}, {"ids": "doc-1"}, {"input_ids": None}])
def test_text_is_preferred_to_fields_that_hold_no_ids(extra):
    assert read_ids([{"text": text, **extra} for text in PROSE]) == read_ids(PROSE)


def test_errors_do_not_quote_the_text():
    class Dataset(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            raise KeyError("secret")

    class FailingTokenizer:
        def encode(self, text):
            raise KeyError(text)

    cases = [(Dataset(), True), (["secret"], FailingTokenizer()), ([{"a secret sentence, as a key": 1}], True)]
    for texts, tokenizer in cases:
        with pytest.raises(TextError) as caught:
            read_ids(texts, tokenizer=tokenizer)
        assert "secret" not in str(caught.value)
