"""One interface to Transformers, Tokenizers, tiktoken, SentencePiece and custom tokenizers."""

import copy
import inspect
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from geomcallback.data.content import Conversation
from geomcallback.errors import TextError


class Tokenizer:
    """Wraps an object with an `encode` method, and never changes it.

    Attributes:
        bos: The id that the tokenizer puts before a text, if any.
        pad: The pad id, if it declares one.
        eos: The end-of-text id, if it declares one.
        special: The ids of its special tokens.
        size: The size of its vocabulary, if it declares one.
    """

    def __init__(self, tokenizer: object) -> None:
        if not hasattr(tokenizer, "encode"):
            tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a multimodal processor holds one
        if not callable(encode := getattr(tokenizer, "encode", None)):
            raise TypeError(f"tokenizer must be a name or have an encode method, got {type(tokenizer).__name__}")
        self._tokenizer: Any = tokenizer
        self.pad: int | None = getattr(tokenizer, "pad_token_id", None)
        self.eos: int | None = getattr(tokenizer, "eos_token_id", None)
        self.special: set[int] = set(getattr(tokenizer, "all_special_ids", ()))
        self.size = _get_vocabulary_size(tokenizer)
        is_from_transformers = hasattr(tokenizer, "model_max_length")
        self._decode_options = {"clean_up_tokenization_spaces": False} if is_from_transformers else {}
        self._encode_options: dict[str, object] = {"verbose": False} if is_from_transformers else {}
        parameters = inspect.signature(encode).parameters
        if "allowed_special" in parameters:  # tiktoken: a separator in the text becomes its id, as in Transformers
            self._encode_options["allowed_special"] = "all"
        self._plain_options = {"add_special_tokens": False} if "add_special_tokens" in parameters else {}
        self.bos: int | None = None
        with suppress(TextError):  # a character-level vocabulary may lack the letter
            marked_ids, plain_ids = self._encode("a", {}), self.encode("a")
            if len(marked_ids) > len(plain_ids) > 0 and marked_ids[0] != plain_ids[0]:
                self.bos = int(marked_ids[0])

    @classmethod
    def from_candidates(cls, *candidates: object) -> Self | None:
        """Wrap the first candidate that is not None. A string or a path is loaded with Transformers."""
        candidate = next((candidate for candidate in candidates if candidate is not None), None)
        if isinstance(candidate, (str, os.PathLike)):
            return cls.load(os.fspath(candidate))
        return candidate if candidate is None or isinstance(candidate, cls) else cls(candidate)

    @classmethod
    def load(cls, name: str, trust_remote_code: bool = False) -> Self:
        """Load the tokenizer of a hub model or a directory. Raises OSError or ValueError if it has none."""
        from transformers import AutoTokenizer  # type: ignore[attr-defined]

        tokenizer = cls(AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code))
        # If the files are missing, Transformers can return a tokenizer that has only special tokens.
        if (tokenizer.size or 0) <= len(tokenizer.special) + 1:
            raise ValueError(f"{name} holds no tokenizer")
        return tokenizer

    @classmethod
    def load_if_saved(cls, name: str, trust_remote_code: bool = False) -> Self | None:
        """Load the tokenizer that was saved with the model `name`, or return None if there is none."""
        try:
            return cls.load(name, trust_remote_code)
        except (OSError, ValueError, TypeError):
            return None

    def encode(self, text: str) -> np.ndarray:
        """Return the ids of `text`, with no special tokens, padding or truncation. Raises TextError on failure."""
        return self._encode(text, self._plain_options)

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, with U+FFFD for each id that the tokenizer rejects. Never raises."""
        ids = [int(token) for token in ids]
        if not hasattr(self._tokenizer, "decode"):
            return format_token_ids(ids)
        for convert in (list, torch.tensor):  # litgpt takes only a tensor
            with suppress(Exception):
                text = self._tokenizer.decode(convert(ids), **self._decode_options)
                return text.decode(errors="replace") if isinstance(text, bytes) else str(text)
        if len(ids) <= 1:
            return "\ufffd" * len(ids)
        return self.decode(ids[: len(ids) // 2]) + self.decode(ids[len(ids) // 2 :])

    def render_conversation(self, conversation: Conversation) -> str:
        """Apply the chat template. Raises TextError if there is none, or if it rejects the messages."""
        if not getattr(self._tokenizer, "chat_template", None):
            raise TextError("chat messages require a tokenizer with a chat_template, and this one has none")
        try:
            return self._tokenizer.apply_chat_template(conversation.messages, conversation.tools, tokenize=False)
        except Exception as error:  # its message may quote the text
            raise TextError(f"the chat template rejected the messages with {type(error).__name__}") from error

    @cached_property
    def _unrestricted_copy(self) -> Any:
        tokenizer = copy.deepcopy(self._tokenizer)
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        backend.no_truncation()
        backend.no_padding()
        return tokenizer

    def _encode(self, text: str, options: dict[str, bool]) -> np.ndarray:
        # Tokenizers applies stored truncation and padding. Transformers clears them, which changes the saved file.
        backend = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer)
        is_restricted = hasattr(backend, "no_truncation") and (backend.truncation or backend.padding)
        tokenizer = self._unrestricted_copy if is_restricted else self._tokenizer
        text = text.encode(errors="replace").decode()  # JSON can hold lone surrogates, which tokenizers reject
        try:
            encoding = tokenizer.encode(text, **options, **self._encode_options)
        except Exception as error:  # its message may quote the text
            raise TextError(f"the tokenizer's encode method raised {type(error).__name__}") from error
        return np.asarray(getattr(encoding, "ids", encoding), dtype=np.int64).reshape(-1)


def _get_vocabulary_size(tokenizer: object) -> int | None:
    # Transformers and SentencePiece, then tiktoken, Tokenizers and litgpt
    for name in ("__len__", "n_vocab", "get_vocab_size", "vocab_size"):
        size = getattr(tokenizer, name, None)
        if isinstance(size := size() if callable(size) else size, int):
            return size
    return None


def format_token_ids(ids: Iterable[int]) -> str:
    """Return the substitute for text when there is no tokenizer."""
    return "".join(f" #{token}" for token in ids)
