"""Hold a request's output to a JSON schema. xgrammar writes the bitmask that the runner takes."""

import functools
import importlib
import re
from typing import Any

import torch

from samedraw.cli.model import Vocabulary


def _xgrammar() -> Any:
    try:
        return importlib.import_module("xgrammar")
    except ImportError:
        raise ImportError("a JSON schema needs xgrammar: pip install xgrammar") from None


@functools.lru_cache(1)
def _compiler(vocabulary: Vocabulary) -> Any:
    xgrammar = _xgrammar()
    # xgrammar never allows an empty token, so this keeps special tokens out of strings.
    tokens = [
        b"" if vocabulary.is_special(token_id) else data
        for token_id, data in enumerate(vocabulary.vocabulary[: vocabulary.size])
    ]
    if not vocabulary.eos_token_ids:
        raise ValueError(f"{vocabulary.name} has no EOS token with which to end a JSON value")
    described = xgrammar.TokenizerInfo(
        tokens, vocab_size=vocabulary.size, stop_token_ids=vocabulary.eos_token_ids
    )
    return xgrammar.GrammarCompiler(described, max_threads=1)


class Grammar:
    """One request's matcher, which tracks how much of the schema its output has filled."""

    def __init__(self, vocabulary: Vocabulary, schema: str) -> None:
        try:
            # With free whitespace, a small model can write line ends until the limit.
            compiled = _compiler(vocabulary).compile_json_schema(schema, any_whitespace=False)
        except RuntimeError as error:
            cause = re.sub(r"^\[.*?\] \S+:\d+: ", "", str(error))  # Its time and source line.
            raise ValueError(f"the JSON schema cannot be compiled: {cause}") from None
        self._matcher = _xgrammar().GrammarMatcher(compiled)

    def accept(self, token_id: int) -> bool:
        """Move past a token, if the schema allows it."""
        return bool(self._matcher.accept_token(token_id))

    def fill(self, bitmask: torch.Tensor, row: int) -> None:
        self._matcher.fill_next_token_bitmask(bitmask, row)


def bitmask_for(grammars: list[Grammar | None], vocab_size: int) -> torch.Tensor | None:
    """A row for each entry. One with no grammar allows every token."""
    if not any(grammars):
        return None
    bitmask: torch.Tensor = _xgrammar().allocate_token_bitmask(len(grammars), vocab_size)
    for row, grammar in enumerate(grammars):
        if grammar is not None:
            grammar.fill(bitmask, row)
    return bitmask
