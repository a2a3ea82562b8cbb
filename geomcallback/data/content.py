"""Extracts the text, the conversation or the unpadded token ids from one row."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from geomcallback.errors import TextError

ID_FIELDS = ("input_ids", "tokens", "ids")
_DEFAULT_FIELDS = (*ID_FIELDS, "text", "messages")
_COMPANION_FIELDS = ("attention_mask", "labels", "tools")
_IGNORED_LABEL = -100
_MIN_UNMARKED_PADDING = 8  # equal tokens at one end of a row; text has no such runs


@dataclass(frozen=True, repr=False)
class Conversation:
    """The arguments of a chat template."""

    messages: list[dict[str, object]]
    tools: object = None


def select_columns(names: Collection[str], field: str | None) -> list[str]:
    """Return the columns of a table that `extract_row_content` uses. Raises TextError if none can hold the text."""
    candidates = [name for name in ([field] if field else _DEFAULT_FIELDS) if name in names]
    if not candidates:
        # In a table without a header, the names are text, which an error must not quote.
        are_names = len(names) <= 50 and all(re.fullmatch(r"([\w./-]{0,40}|\w+:? \w+)", str(x), re.A) for x in names)
        available = list(names) if are_names else f"{len(names)} fields whose names are not identifiers"
        raise TextError(
            f"no field {field or 'text'!r} among {available}; set the field option. "
            "A table's first row must be its header"
        )
    return candidates + [name for name in _COMPANION_FIELDS if name in names and name != field]


def extract_row_content(
    row: object, field: str | None, use_labels: bool = True
) -> Iterator[str | Conversation | np.ndarray]:
    """Yield the content of `row`, which may be a batch. Ids lack the padding that a mask or labels mark.

    Raises:
        TextError: The row has no such field, or its value is not text, messages or token ids.
    """
    companions: Mapping[str, object] = {}
    if isinstance(row, Mapping):
        row, companions = row[_select_field(row, field)], row
    elif _is_input_target_pair(row):
        row = row[0]  # type: ignore[index]
    if row is None or isinstance(row, str):
        yield row or ""
    elif is_conversation(row):
        # A columnar format adds a null for each key that only other messages have.
        messages = [{key: value for key, value in item.items() if value is not None} for item in row]  # type: ignore[attr-defined]
        yield Conversation(messages, companions.get("tools"))
    else:
        labels = companions.get("labels") if use_labels else None
        yield from _strip_marked_padding(to_id_array(row), companions.get("attention_mask"), labels)


def is_conversation(value: object) -> bool:
    """Return whether `value` is a list of chat messages."""
    if not isinstance(value, (list, tuple)) or not value:
        return False
    return all(isinstance(message, Mapping) and "role" in message for message in value)


def to_id_array(values: object) -> np.ndarray:
    """Return `values` as an integer array of one or two dimensions, without a copy. Raises TextError otherwise."""
    ids = _to_array(values)
    if ids.size and (ids.dtype.kind not in "iu" or ids.ndim not in (1, 2)):
        kind = {"U": "strings", "O": "objects"}.get(ids.dtype.kind, ids.dtype)
        raise TextError(f"expected text, chat messages or integer token ids, got {kind} of shape {list(ids.shape)}")
    return ids


def find_padding(ids: np.ndarray, pad: int | None, eos: int | None) -> np.ndarray:
    """Return the mask of pad tokens. If `pad` is also `eos`, a single one separates documents and is kept."""
    if pad is None:
        return np.zeros(len(ids), dtype=bool)
    is_pad = np.pad(ids == pad, 1)
    return is_pad[1:-1] if pad != eos else is_pad[1:-1] & (is_pad[:-2] | is_pad[2:])


def strip_padding_and_overlap(row: np.ndarray, previous_row: np.ndarray) -> np.ndarray:
    """Return an evaluation row without unmarked padding, and without its overlap with `previous_row`."""
    for _ in range(2):
        if len(row) >= _MIN_UNMARKED_PADDING and (row[-_MIN_UNMARKED_PADDING:] == row[-1]).all():
            row = row[: len(row) - int(np.argmax(np.append(row[::-1] != row[-1], True)))]
        row = row[::-1]
    if len(row) == len(previous_row) > 2 * _MIN_UNMARKED_PADDING:
        for shift in np.flatnonzero(previous_row[1 : len(row) // 2 + 1] == row[0]) + 1:
            if np.array_equal(previous_row[shift:], row[:-shift]):  # a sliding window over one text
                return row[-shift:]
    return row


def _select_field(row: Mapping[str, object], field: str | None) -> str:
    names = [name for name in select_columns(row.keys(), field) if name == field or name in _DEFAULT_FIELDS]
    if field:
        return field
    # `tokens` may be a count or a list of words, and `ids` the name of the record.
    for name in names:
        value = row[name]
        if _is_id_sequence(value) if name in ID_FIELDS else isinstance(value, str if name == "text" else list):
            return name
    name = next((name for name in reversed(names) if row[name] is not None), names[0])
    if "text" in names and row["text"] is None:
        return "text"
    if isinstance(row[name], str):
        raise TextError(f"the field {name!r} must hold a list, got a string; set field={name!r} to read it as text")
    return name


def _is_id_sequence(value: object) -> bool:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str) and not (value and isinstance(value[0], str))


def _is_input_target_pair(row: object) -> bool:
    """Return whether `row` is a tuple that starts with text or ids, or the list that collation makes of one."""
    if not (isinstance(row, (tuple, list)) and row):
        return False
    if isinstance(row, tuple):
        return isinstance(row[0], str) or np.ndim(row[0]) > 0
    return isinstance(row[0], (torch.Tensor, np.ndarray)) and row[0].ndim > 0


def _to_array(values: object) -> np.ndarray:
    try:
        return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
    except (ValueError, TypeError) as error:
        raise TextError("expected text, chat messages or integer token ids, got values that form no array") from error


def _strip_marked_padding(ids: np.ndarray, mask: object, labels: object) -> Iterator[np.ndarray]:
    if mask is not None and (mask := _to_array(mask)).shape == ids.shape:
        is_token = mask != 0
    elif labels is not None and (labels := _to_array(labels)).shape == ids.shape and ids.size:
        # Ignored labels at the end of a row are padding if they repeat its last token.
        is_padding = (labels == _IGNORED_LABEL) & (ids == ids[..., -1:])
        is_token = ~np.logical_and.accumulate(is_padding[..., ::-1], axis=-1)[..., ::-1]
    else:
        yield from np.atleast_2d(ids)
        return
    yield from (row[keep] for row, keep in zip(np.atleast_2d(ids), np.atleast_2d(is_token), strict=True))
