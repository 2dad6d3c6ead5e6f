"""Collect prompts from arguments and files, and turn their text into token ids."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from samedraw.cli.files import read_records
from samedraw.cli.model import Vocabulary

_PROMPT_KEYS = ("prompt", "text", "messages", "prompt_token_ids")
_ID_KEYS = ("id", "custom_id")
_NESTED_KEYS = ("body", "params", "sampling_params")
_BATCH_FILE_KEYS = ("method", "url")


@dataclass(frozen=True)
class Prompt:
    """One prompt as it was given, with the other fields of its record."""

    id: str
    place: str  # Where it came from, for error messages.
    content: str | list[Any]  # Text, token ids or chat messages.
    fields: dict[str, Any]

    def token_ids(self, vocabulary: Vocabulary, *, room: int = 0) -> list[int]:
        """The prompt's ids, which must leave `room` tokens of the model's context free."""
        if isinstance(self.content, str):
            token_ids = vocabulary.encode_prompt(self.content)
        elif isinstance(self.content[0], dict):
            token_ids = vocabulary.encode_chat(self.content)
        else:
            token_ids = self.content
        if not token_ids:
            raise ValueError("the prompt is empty, and the model has no token to start from")
        for token_id in token_ids:
            if not 0 <= token_id < vocabulary.size:
                raise ValueError(f"token id {token_id} is outside [0, {vocabulary.size})")
        if len(token_ids) + room > vocabulary.context:
            raise ValueError(
                f"the prompt has {len(token_ids)} tokens, and at most {vocabulary.context - room} "
                f"fit the model's context of {vocabulary.context}"
            )
        return token_ids

    @property
    def text(self) -> str:
        """What to show for it: the text, the last message, or the ids."""
        if isinstance(self.content, list) and isinstance(self.content[-1], dict):
            return str(self.content[-1]["content"])
        return str(self.content)


def add_arguments(parser: argparse.ArgumentParser, noun: str = "PROMPT") -> None:
    parser.add_argument(
        "texts", nargs="*", default=[], metavar=noun, help="one or more, each in quotes"
    )
    group = parser.add_argument_group("input")
    group.add_argument(
        "--prompts",
        "--file",
        metavar="FILE",
        help="JSON Lines, a JSON array, or a .txt file with one on each line; - is stdin",
    )
    group.add_argument(
        "--ignore-field",
        action="append",
        default=[],
        metavar="NAME",
        help="skip this field of the file's records, such as a column of your own",
    )
    group.add_argument("--chat", action="store_true", help="send each as a user's chat message")
    group.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")


def read_prompts(args: argparse.Namespace) -> list[Prompt]:
    records = [(f"prompt {number}", text) for number, text in enumerate(args.texts, start=1)]
    if args.prompts is not None:
        records += read_records(args.prompts)
    if not records:
        raise ValueError("no prompt: give one after the model, or a file with --prompts")
    prompts: dict[str, Prompt] = {}
    for number, (place, record) in enumerate(records, start=1):
        with at(place):
            fields = {k: v for k, v in _fields(record).items() if k not in args.ignore_field}
            ids = [fields.pop(key) for key in _ID_KEYS if key in fields]
            prompt_id = str(ids[0] if ids else number)
            if prompt_id in prompts:
                raise ValueError(f"the id {prompt_id!r} is also that of {prompts[prompt_id].place}")
            content = _take_content(fields)
        if isinstance(content, str) and (args.chat or args.system is not None):
            content = [{"role": "user", "content": content}]
        if args.system is not None and _is_chat(content) and content[0]["role"] != "system":
            content = [{"role": "system", "content": args.system}, *content]
        prompts[prompt_id] = Prompt(prompt_id, place, content, fields)
    return list(prompts.values())


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Put `place` in front of the message of any complaint about input."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{place}: {error}") from error


def _fields(record: object) -> dict[str, Any]:
    if isinstance(record, str):
        return {"prompt": record}
    if not isinstance(record, dict):
        raise TypeError(f'expected an object such as {{"prompt": "..."}}, got {record!r:.40}')
    fields: dict[str, Any] = {}
    for key, value in record.items():
        if value is None or key in _BATCH_FILE_KEYS:
            continue
        entries = (
            _fields(value) if key in _NESTED_KEYS and isinstance(value, dict) else {key: value}
        )
        if repeated := entries.keys() & fields.keys():
            raise ValueError(f"{min(repeated)!r} is given twice")
        fields |= entries
    return fields


def _take_content(fields: dict[str, Any]) -> Any:
    keys = [key for key in _PROMPT_KEYS if key in fields]
    if len(keys) != 1:
        found = ", ".join(map(repr, keys or fields)) or "nothing"
        raise ValueError(f"expected one of {', '.join(_PROMPT_KEYS)}; found {found}")
    key, content = keys[0], fields.pop(keys[0])
    if key == "messages":
        if not _is_chat(content):
            raise TypeError('messages must be a list of {"role": ..., "content": ...} objects')
        return [{**message, "content": _message_text(message["content"])} for message in content]
    is_ids = isinstance(content, list) and content and all(type(i) is int for i in content)
    if not (is_ids or (isinstance(content, str) and key != "prompt_token_ids")):
        raise TypeError(f"{key} must be text or a list of token ids, got {content!r:.40}")
    return content


def _is_chat(content: object) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in content)
    )


def _message_text(content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "\n".join(part["text"] for part in content)
    raise TypeError(f"a message's content must be text, got {content!r:.40}")
