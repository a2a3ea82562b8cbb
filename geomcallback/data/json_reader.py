"""Reads JSON Lines and JSON arrays incrementally."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from geomcallback.data.content import is_conversation
from geomcallback.data.files import MAX_RECORD_LENGTH, TextFile, open_text_file
from geomcallback.errors import TextError

MAX_NESTING_DEPTH = 100
_BLOCK_LENGTH = 2**14
_WHITESPACE = re.compile(r"[\s\ufeff]*")  # concatenated files can have a byte-order mark before any record
_DECODER = json.JSONDecoder()
_LOOKAHEAD = 16  # an error or a number this close to the end of the buffer may continue in the next block


def read_json_rows(path: Path, encoding: str) -> Iterator[tuple[str, object]]:
    """Yield the source label and the value of each top-level value, or of each item of a top-level array.

    An array of token ids or of chat messages is one record.

    Raises:
        TextError: The file is not JSON, or a record is past the limit of length or nesting.
    """
    with open_text_file(path, encoding) as file:
        scanner = _Scanner(file)
        while character := scanner.peek():
            if character != "[" or scanner.is_at_id_array():
                yield scanner.label, scanner.read_value()
                continue
            label, items = scanner.label, scanner.read_array_items()
            for index, item in enumerate(items):
                if index == 0 and is_conversation([item]) and "text" not in item:  # type: ignore[operator]
                    yield label, [item, *items]
                else:
                    yield f"{file.label}, item {index}", item


class _Scanner:
    """Applies the standard decoder to a buffer that holds little more than one record."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._buffer = ""
        self._position = 0
        self._line_number = 1

    @property
    def label(self) -> str:
        return f"{self._file.label}, line {self._line_number}"

    def peek(self) -> str:
        """Skip whitespace, and return the next character, or an empty string at the end of the file."""
        skipped_length = 0
        while True:
            end = _WHITESPACE.match(self._buffer, self._position).end()  # type: ignore[union-attr]
            skipped_length += end - self._position
            self._advance(end)
            self._validate_length(skipped_length)
            if end < len(self._buffer) or not self._extend_buffer():
                return self._buffer[self._position : self._position + 1]

    def is_at_id_array(self) -> bool:
        if len(self._buffer) - self._position < _BLOCK_LENGTH // 2:
            self._extend_buffer()
        return bool(re.compile(r"\[\s*[-\d]").match(self._buffer, self._position))

    def read_array_items(self) -> Iterator[object]:
        self._advance(self._position + 1)
        while self.peek() != "]":
            yield self.read_value()
            if (separator := self.peek()) == ",":
                self._advance(self._position + 1)
            elif separator != "]":
                raise TextError(f"{self.label} is not JSON (expected ',' or ']' after an item of the array)")
        self._advance(self._position + 1)

    def read_value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                is_incomplete = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LOOKAHEAD
                if is_incomplete:
                    self._validate_length(len(self._buffer) - self._position)
                if not (is_incomplete and self._extend_buffer()):
                    raise TextError(f"{self.label} is not JSON ({error.msg.removesuffix(' at')})") from None
            except RecursionError:
                raise self._build_nesting_error() from None
            except ValueError:
                raise TextError(f"{self.label} holds an integer with more digits than Python converts") from None
        bracket_count = sum(self._buffer.count(bracket, self._position, end) for bracket in "[{")
        if bracket_count > MAX_NESTING_DEPTH and _exceeds_depth(value):
            raise self._build_nesting_error()
        self._advance(end)
        return value

    def _advance(self, position: int) -> None:
        self._line_number += self._buffer.count("\n", self._position, position)
        self._position = position

    def _extend_buffer(self) -> bool:
        remainder = self._buffer[self._position :]
        block = self._file.read(min(max(_BLOCK_LENGTH, 3 * len(remainder)), MAX_RECORD_LENGTH + 1 - len(remainder)))
        self._buffer, self._position = remainder + block, 0
        return bool(block)

    def _validate_length(self, length: int) -> None:
        if length > MAX_RECORD_LENGTH:
            raise TextError(f"{self.label} is over the limit of {MAX_RECORD_LENGTH:,} characters for one record")

    def _build_nesting_error(self) -> TextError:
        return TextError(f"{self.label} is nested deeper than the limit of {MAX_NESTING_DEPTH} levels")


def _exceeds_depth(value: object) -> bool:
    containers = [value] if isinstance(value, (list, dict)) else []
    for _ in range(MAX_NESTING_DEPTH):
        children = (child for item in containers for child in (item.values() if isinstance(item, dict) else item))
        containers = [child for child in children if isinstance(child, (list, dict))]
    return bool(containers)
