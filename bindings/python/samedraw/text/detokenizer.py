"""Turns a request's tokens into text as they arrive, and ends it at a stop string."""

import bisect
import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from samedraw._brief import brief
from samedraw._codec import REPLACEMENT, Codec

_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.


class Detokenizer:
    """The text that one request's tokens add to its prompt.

    Args:
        tokenizer: A transformers tokenizer, or its `Codec`.
        prompt_token_ids: What the output continues.
        stop: Texts that end the output. One may span tokens, or spell a special token. The
            first to be complete wins, and of two that end together, the one that is listed first.
        min_tokens: A stop string that is complete within this many tokens is ignored.
        include_stop: Whether the text keeps the stop string.
        skip_special_tokens: Whether it leaves special tokens out.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt_token_ids: Sequence[int] = (),
        stop: str | Iterable[str] = (),
        *,
        min_tokens: int = 0,
        include_stop: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        self.stop_string: str | None = None
        """The stop string that ended it."""
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError(f"stop must be text or a list of texts, none empty, got {brief(stop)}")
        self._ranks = {text: rank for rank, text in enumerate(dict.fromkeys(stops))}
        self._codec = Codec.of(tokenizer)
        self._decoder = _Decoder(self._codec, [int(i) for i in prompt_token_ids])
        self._tokens_before_stops = min_tokens
        self._include_stop, self._skip_special = include_stop, skip_special_tokens
        self._plain, self._with_specials = _StopMatcher(stops), _StopMatcher(stops)
        # Where each skipped token starts in the text with special tokens, and the total length of
        # those before it. The last total is that of all.
        self._skipped_starts: list[int] = []
        self._skipped_totals = [0]
        self._released: list[str] = []
        self._num_released = 0
        self._held = ""

    @property
    def text(self) -> str:
        """The output so far."""
        self._released = ["".join(self._released)]
        return self._released[0] + self._held

    def push(self, token_id: int) -> str:
        """Take the next token, and return the new text that is safe to send."""
        if self.stop_string is not None:
            raise ValueError(f"the text has already ended, at {self.stop_string!r}")
        token_id = int(token_id)  # It may be an element of a tensor.
        searched = self._plain.length, self._with_specials.length
        if self._skip_special and self._codec.is_special(token_id):
            piece = self._codec.piece(token_id)
            self._with_specials.add(piece)
            self._skipped_starts.append(searched[1])
            self._skipped_totals.append(self._skipped_totals[-1] + len(piece))
        else:
            self._add(self._decoder.step(token_id))
        self._tokens_before_stops -= 1
        if self._tokens_before_stops < 0:
            self._cut_at_stop(*searched)
        if self.stop_string is not None:
            return self._release(self._plain.length)
        return self._release(min(self._plain.narrow(), self._in_text(self._with_specials.narrow())))

    def finish(self) -> str:
        """Return what `push` has held back. An unfinished character becomes U+FFFD."""
        if self.stop_string is None:
            self._add(self._decoder.flush())
        return self._release(self._plain.length)

    def read(self, token_ids: Iterable[int]) -> str:
        """Take all the tokens, up to a stop string, and return the whole text."""
        for token_id in token_ids:
            if self.stop_string is None:
                self.push(token_id)
        self.finish()
        return self.text

    def _add(self, text: str) -> None:
        self._held += text
        self._plain.add(text)
        self._with_specials.add(text)

    def _in_text(self, position: int) -> int:
        """Turn a position in the text with special tokens into one in `text`, which has none."""
        count = bisect.bisect_left(self._skipped_starts, position)
        if count == 0:
            return position
        last_skipped = self._skipped_starts[count - 1] - self._skipped_totals[count - 1]
        return max(position - self._skipped_totals[count], last_skipped)

    def _cut_at_stop(self, text_searched: int, specials_searched: int) -> None:
        found = self._plain.matches(text_searched) + [
            (self._in_text(start), self._in_text(end), stop)
            for start, end, stop in self._with_specials.matches(specials_searched)
        ]
        if found:
            start, end, self.stop_string = min(found, key=lambda m: (m[1], self._ranks[m[2]]))
            self._held = self._held[: self._in_held(end if self._include_stop else start)]

    def _in_held(self, position: int) -> int:
        return max(0, position - self._num_released)

    def _release(self, end: int) -> str:
        count = self._in_held(end)
        text, self._held = self._held[:count], self._held[count:]
        self._released.append(text)
        self._num_released += len(text)
        return text


class _StopMatcher:
    """Looks for stop strings in a growing text, of which it keeps the end that could begin one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = sorted(set(stops))
        self._longest = max(map(len, stops), default=0)
        self._tail = ""
        self.length = 0

    def add(self, text: str) -> None:
        self._tail += text
        self.length += len(text)

    def matches(self, searched: int) -> list[tuple[int, int, str]]:
        """The start, end and text of each stop's first match that ends past `searched`."""
        offset = self.length - len(self._tail)
        return [
            (offset + at, offset + at + len(stop), stop)
            for stop in self._stops
            if (at := self._tail.find(stop, max(0, searched - offset - len(stop) + 1))) >= 0
        ]

    def narrow(self) -> int:
        """Drop the text in which no stop string can begin, and return where the rest starts."""
        tail = self._tail[max(0, len(self._tail) - self._longest + 1) :]
        while tail and not self._begins_a_stop(tail):
            tail = tail[1:]
        self._tail = tail
        return self.length - len(tail)

    def _begins_a_stop(self, text: str) -> bool:
        after = bisect.bisect_left(self._stops, text)
        return after < len(self._stops) and self._stops[after].startswith(text)


class _Decoder:
    """Decodes token by token with tokenizers' `DecodeStream`, but for parts of characters.

    With byte fallback, one stray byte makes `DecodeStream` replace a whole run of bytes, even good
    characters that it has already returned, and then raise. So tokens that are a part of a
    character go to Python's incremental decoder, which replaces only the bad bytes.
    """

    def __init__(self, codec: Codec, prompt_token_ids: Sequence[int]) -> None:
        self._codec = codec
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # A prompt of ids may end inside a character, which the output then completes.
        self._utf8.decode(codec.spell(prompt_token_ids[-_LONGEST_CHARACTER:]))
        self._before: list[int] = []
        self._stream: Any = None
        last = [i for i in prompt_token_ids[-1:] if self._is_whole(i)]
        self._restart([*codec.filler_ids, *last] if codec.has_text(prompt_token_ids) else [])

    def step(self, token_id: int) -> str:
        codec = self._codec
        if not codec.token_bytes(token_id):
            return ""
        if not self._is_whole(token_id):
            self._restart(codec.filler_ids)
            return self._utf8.decode(codec.token_bytes(token_id))
        if self._stream is not None:
            return self.flush() + (self._stream.step(codec.backend, token_id) or "")
        before, self._before = self._before, [token_id]
        return self.flush() + codec.added_text(before, token_id)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)

    def _is_whole(self, token_id: int) -> bool:
        piece = self._codec.piece(token_id)
        return bool(piece) and REPLACEMENT not in piece

    def _restart(self, before: list[int]) -> None:
        self._before = before
        if self._codec.backend is not None:
            from tokenizers.decoders import DecodeStream

            self._stream = DecodeStream(ids=before, skip_special_tokens=False)
