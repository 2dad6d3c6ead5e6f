"""Converts between text and token ids in the middle of a document.

A tokenizer's own `encode` and `decode` take their input for a whole document. SentencePiece-style
ones add a space in front of it, and all of them lose the bytes of a part of a character.

`Codec` is public as `samedraw.text.Codec`. It stands here because `request_body` needs it too.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from samedraw._brief import brief

REPLACEMENT = "\ufffd"

_CONTEXT_TOKENS = 4
# A text is encoded after one of these so that it gets no dummy prefix. Several are tried, since the
# tokenizer may merge a separator with the text's first character.
_SEPARATORS = ("\n", "0", ".", "\ue000")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a visible Latin-1 byte as itself, and numbers the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))
}


@dataclass
class _Tables:
    """What has been found out about one tokenizer. It holds no caller's text, and no tokenizer."""

    size: int  # The tokenizer's length. If that changes, tokens were added and these are stale.
    num_ids: int
    added: dict[int, str]  # The tokens that are matched in a text before the rest is split.
    filler_ids: list[int]
    separators: dict[bool, list[tuple[str, list[int]]]] = field(default_factory=dict)
    token_bytes: dict[int, bytes] = field(default_factory=dict)
    is_special: dict[int, bool] = field(default_factory=dict)
    vocabulary: tuple[bytes, ...] = ()
    joined: tuple[bytes, list[int]] | None = None  # The vocabulary, and where each token ends.


_TABLES: WeakKeyDictionary[Any, _Tables] = WeakKeyDictionary()


class Codec:
    """A transformers tokenizer, for text that continues other text.

    Codecs of one tokenizer share its tables, so a new one costs little.
    """

    def __init__(self, tokenizer: Any) -> None:
        if not all(hasattr(tokenizer, name) for name in ("decode", "convert_ids_to_tokens")):
            raise TypeError(f"expected a transformers tokenizer, got {type(tokenizer).__name__}")
        self.tokenizer: Any = tokenizer
        """The transformers tokenizer."""
        self.backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        """Its `tokenizers.Tokenizer`, or None if it is written in Python."""
        tables = _TABLES.get(tokenizer)
        if tables is None or tables.size != len(tokenizer):
            tables = _TABLES[tokenizer] = _Tables(
                size=len(tokenizer),
                num_ids=max(tokenizer.get_vocab().values(), default=-1) + 1,
                added={i: text for text, i in tokenizer.get_added_vocab().items()},
                filler_ids=self.encode("a")[-1:],
            )
        self._tables = tables
        self.num_ids: int = tables.num_ids
        """One more than the tokenizer's largest id. A model's head may be padded beyond it."""
        self.filler_ids: list[int] = list(tables.filler_ids)
        """An ordinary token to decode after, since a document's first token loses its space."""

    @staticmethod
    def of(tokenizer: Any) -> Codec:
        """Return a codec for `tokenizer`, which may be one already."""
        return tokenizer if isinstance(tokenizer, Codec) else Codec(tokenizer)

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        """Return the ids of `text` at the start of a document."""
        _utf8(text)
        return list(self.tokenizer.encode(text, add_special_tokens=special_tokens))

    def encode_after(self, before: Sequence[int], text: str) -> list[int]:
        """Return ids that add exactly `text` to `before`, which stays as it is.

        It raises ValueError if there are none, as when the tokenizer folds case.
        """
        if self.has_text(before):
            lead = self.spell(before[-_CONTEXT_TOKENS:]).decode(errors="ignore")
            token_ids = self._continue(lead, text)
            if self.spell(token_ids) != _utf8(text):  # The lead may have swallowed a space.
                token_ids = self.encode_inside(text)
            spelled = self.spell(token_ids).decode(errors="replace")
        else:
            token_ids = self.encode(text)
            if self._decode(token_ids) != text:  # Put back the space that a document's start loses.
                loses_space = self._decode(self.encode_inside(" a")) == "a"
                token_ids = self.encode_inside(" " * loses_space + text)
            spelled = self._decode(token_ids)
        if spelled != text:
            raise ValueError(f"the tokenizer cannot spell {brief(text)}: it gives {brief(spelled)}")
        return token_ids

    def encode_inside(self, text: str) -> list[int]:
        """Return the ids of `text` in the middle of a document, as the tokenizer normalises it."""
        return self._continue("", text)

    def token_bytes(self, token_id: int) -> bytes:
        """Return what a token adds to a text. An id that the tokenizer lacks adds nothing."""
        if not 0 <= token_id < self.num_ids:
            return b""
        known = self._tables.token_bytes
        if token_id not in known:
            known[token_id] = self._bytes_of(token_id, self.added_text(self.filler_ids, token_id))
        return known[token_id]

    def spell(self, token_ids: Sequence[int]) -> bytes:
        """Return the joined `token_bytes` of several tokens, special ones included."""
        return b"".join(map(self.token_bytes, token_ids))

    def piece(self, token_id: int) -> str:
        """Return one token's text, with U+FFFD for a part of a character."""
        return self.token_bytes(token_id).decode(errors="replace")

    def is_special(self, token_id: int) -> bool:
        """Return whether `skip_special_tokens` leaves this token out."""
        if not self.token_bytes(token_id):
            return False
        known = self._tables.is_special
        if token_id not in known:
            with_it = self._decode([*self.filler_ids, token_id], skip=True)
            known[token_id] = with_it == self._decode(self.filler_ids, skip=True)
        return known[token_id]

    def has_text(self, token_ids: Sequence[int]) -> bool:
        """Return whether the ids hold any text, after which a space is no dummy prefix."""
        return any(self.token_bytes(i) and not self.is_special(i) for i in reversed(token_ids))

    def added_text(self, before: Sequence[int], token_id: int) -> str:
        """Return how the tokenizer's own decoding of `before` grows with one more token."""
        return self._decode([*before, token_id]).removeprefix(self._decode(before))

    @functools.cached_property
    def vocabulary(self) -> list[bytes]:
        """`token_bytes` of every id."""
        tables = self._tables
        tables.vocabulary = tables.vocabulary or tuple(self._all_bytes())
        return list(tables.vocabulary)

    def bad_word_ids(self, word: str) -> list[list[int]]:
        """Return the ids of a word or phrase, without a space before it and with one."""
        bare = word.lstrip(" ")
        spellings = [self.encode_inside(text) for text in (bare, " " + bare) if text]
        if not any(spellings):
            raise ValueError(f"bad_words has {brief(word)}, for which the tokenizer has no tokens")
        return [token_ids for token_ids in spellings if token_ids]

    def ids_containing(self, text: str) -> list[int]:
        """Return every token that has `text` in it."""
        if self._tables.joined is None:  # No UTF-8 holds 0xFF, so no match spans two tokens.
            ends = itertools.accumulate(len(data) + 1 for data in self.vocabulary)
            self._tables.joined = b"\xff".join(self.vocabulary), list(ends)
        joined, token_ends = self._tables.joined
        wanted, found, start = _utf8(text), [], 0
        while (at := joined.find(wanted, start)) >= 0:
            found.append(bisect.bisect_right(token_ends, at))
            start = token_ends[found[-1]]
        return found

    def _continue(self, lead: str, text: str) -> list[int]:
        """The ids of `text` after `lead`, or after a separator where those two would merge."""
        token_ids = self._encode_after_lead(lead, text)
        added = {i: self._tables.added[i] for i in token_ids if i in self._tables.added}
        if not added or self.spell(token_ids) == _utf8(text):
            return token_ids
        # What follows an added token was taken for a new document, so encode each part alone.
        parts, start = [], 0
        for token_id in token_ids:
            if token_id in added and (at := text.find(added[token_id], start)) >= 0:
                parts += [*self._encode_after_lead("" if start else lead, text[start:at]), token_id]
                start = at + len(added[token_id])
            else:
                added.pop(token_id, None)  # It stands for other text, as an unknown token does.
        return parts + self._encode_after_lead("", text[start:]) if start else token_ids

    def _encode_after_lead(self, lead: str, text: str) -> list[int]:
        _utf8(text)
        for before, before_ids in self._leads(lead, has_space=text.startswith(" ")):
            joined = self.encode(before + text)
            if before_ids and joined[: len(before_ids)] == before_ids:
                return joined[len(before_ids) :]
        return self.encode(text)

    def _leads(self, lead: str, *, has_space: bool) -> Iterator[tuple[str, list[int]]]:
        """Texts to put before another, with their ids: `lead`, and then the separators.

        The separators that leave a following word as it is come first.
        """
        if lead:
            yield lead, self.encode(lead)
        word, known = " " * has_space + "a", self._tables.separators

        def alters_word(separator: tuple[str, list[int]]) -> bool:
            text, token_ids = separator
            return self.spell(self.encode(text + word)[len(token_ids) :]) != word.encode()

        if has_space not in known:
            with_ids = [(text, ids) for text in _SEPARATORS if (ids := self.encode(text))]
            known[has_space] = sorted(with_ids, key=alters_word)
        yield from known[has_space]

    def _all_bytes(self) -> list[bytes]:
        if self.backend is None:
            return [self.token_bytes(token_id) for token_id in range(self.num_ids)]
        lead = self._decode(self.filler_ids)
        pairs = [[*self.filler_ids, token_id] for token_id in range(self.num_ids)]
        texts = self.backend.decode_batch(pairs, skip_special_tokens=False)
        return [self._bytes_of(i, text.removeprefix(lead)) for i, text in enumerate(texts)]

    def _bytes_of(self, token_id: int, text: str) -> bytes:
        if REPLACEMENT in text:
            spelling = self.tokenizer.convert_ids_to_tokens(token_id)
            if match := _FALLBACK_BYTE.fullmatch(spelling):
                return bytes.fromhex(match[1])
            if _BYTE_OF_LETTER.keys() >= set(spelling):
                return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        return text.encode()

    def _decode(self, token_ids: Sequence[int], *, skip: bool = False) -> str:
        if self.backend is not None:
            return str(self.backend.decode(list(token_ids), skip_special_tokens=skip))
        return str(
            self.tokenizer.decode(
                list(token_ids), skip_special_tokens=skip, clean_up_tokenization_spaces=False
            )
        )


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode at character {error.start + 1}") from None
