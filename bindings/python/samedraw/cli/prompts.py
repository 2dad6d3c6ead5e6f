"""Collect prompts from arguments and files, and turn their text into token ids."""

import argparse
import contextlib
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from samedraw.cli.encoding import PromptOptions
from samedraw.cli.files import read_records
from samedraw.cli.model import Vocabulary
from samedraw.request_body.layers import MergedBody, as_integers, flatten, from_json_text
from samedraw.request_body.names import PROMPTS

_PROMPT_KEYS = (*PROMPTS, "prompt_token_ids")
_ID_KEYS = ("id", "custom_id")
_NESTED_KEYS = ("body", "params", "sampling_params")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_BATCH_FILE_KEYS = ("method", "url")


@dataclass(frozen=True)
class Prompt:
    """One prompt as it was given, with the other fields of its record."""

    id: str
    place: str  # Where it came from, for error messages.
    content: str | list[Any]  # Text, token ids or chat messages.
    fields: dict[str, Any]
    index: int = 0  # Among the prompts of its record.

    @property
    def is_chat(self) -> bool:
        return _is_chat(self.content)

    def own_options(self) -> PromptOptions:
        """How its own record says to encode it."""
        return PromptOptions.read(MergedBody(self.fields))

    def token_ids(
        self,
        vocabulary: Vocabulary,
        options: PromptOptions | None = None,
        *,
        room: int = 0,
        wanted_room: int = 0,
    ) -> list[int]:
        """The prompt's ids, which must leave `room` tokens of the model's context free.

        A prompt that is truncated to fit leaves `wanted_room`.
        """
        token_ids = (options or self.own_options()).encode(self.content, vocabulary, wanted_room)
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


def read_prompts(args: argparse.Namespace) -> list[Prompt]:
    records = [(f"prompt {number}", text) for number, text in enumerate(args.texts, start=1)]
    if args.prompts is not None:
        records += read_records(args.prompts)
    if not records:
        raise ValueError("no prompt: give one after the model, or a file with --prompts")
    prompts: dict[str, Prompt] = {}
    for number, (place, record) in enumerate(records, start=1):
        with errors_at(place):
            fields = flatten(_fields(record), args.ignore_field)
            ids = [fields.pop(key) for key in _ID_KEYS if key in fields]
            record_id = str(ids[0] if ids else number)
            instructions = _message_text(fields.pop("instructions", ""))
            contents = _take_contents(fields)
            for index, content in enumerate(contents):
                prompt_id = f"{record_id}.{index + 1}" if len(contents) > 1 else record_id
                if prompt_id in prompts:
                    raise ValueError(
                        f"the id {prompt_id!r} is also that of {prompts[prompt_id].place}"
                    )
                if instructions:
                    content = _with_instructions(content, instructions)
                elif args.chat or args.system is not None:
                    content = _as_chat(content, args.system)
                    if args.system is not None and not _is_chat(content):
                        raise ValueError("--system cannot be added to a prompt of token ids")
                prompts[prompt_id] = Prompt(prompt_id, place, content, fields, index)
    return list(prompts.values())


@contextlib.contextmanager
def errors_at(place: str) -> Iterator[None]:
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


def _take_contents(fields: dict[str, Any]) -> list[Any]:
    """Remove a record's prompt, or its batch of prompts, from its fields."""
    if fields.get("input") == "":  # Data sets of instructions have such a column.
        del fields["input"]
    keys = [key for key in _PROMPT_KEYS if key in fields]
    if len(keys) != 1:
        found = ", ".join(map(repr, keys or fields)) or "nothing"
        raise ValueError(f"expected one of {', '.join(_PROMPT_KEYS)}; found {found}")
    key, content = keys[0], as_integers(fields.pop(keys[0]))
    if key in ("messages", "input"):
        messages = _as_chat(content, None) if key == "input" else content
        if not _is_chat(messages):
            raise TypeError(f'{key} must be a list of {{"role": ..., "content": ...}} objects')
        return [[_message(message) for message in messages]]

    def is_prompt(value: object) -> bool:
        if isinstance(value, list):
            return bool(value) and all(type(item) is int for item in value)
        return isinstance(value, str) and not key.endswith("_ids")

    if is_prompt(content):
        return [content]
    if not (isinstance(content, list) and content and all(map(is_prompt, content))):
        one = "a list of token ids" if key.endswith("_ids") else "text or a list of token ids"
        raise TypeError(f"{key} must be {one}, or a list of those, got {content!r:.40}")
    return content


def _as_chat(content: Any, system: str | None) -> Any:
    """Text as a user's message, and messages with `system` in front unless they have their own."""
    if isinstance(content, str):
        content = [{"role": "user", "content": content}]
    if system is not None and _is_chat(content) and content[0]["role"] != "system":
        return [{"role": "system", "content": system}, *content]
    return content


def _with_instructions(content: Any, instructions: str) -> list[Any]:
    if not _is_chat(messages := _as_chat(content, None)):
        raise ValueError("instructions cannot be added to a prompt of token ids")
    return [{"role": "system", "content": instructions}, *messages]


def _is_chat(content: object) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(message, dict) and "role" in message for message in content)
    )


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """A message as chat templates take it, from the form that OpenAI's clients send."""
    role = re.sub(r"[\s.]", "", unicodedata.normalize("NFKC", str(message["role"]))).lower()
    if role in _ROLES and role != message["role"]:  # A template would drop it, or write it out.
        raise ValueError(f"a message has the role {message['role']!r}; did you mean {role!r}?")
    content = message.get("content")
    if content is None and message["role"] == "assistant":  # It only calls a tool.
        content = ""
    message = {key: value for key, value in message.items() if value is not None}
    if isinstance(message.get("tool_calls"), list):
        message["tool_calls"] = [_tool_call(call) for call in message["tool_calls"]]
    return message | {"content": _message_text(content)}


def _tool_call(call: Any) -> Any:
    """Clients send a call's arguments as JSON text, and templates expect the object."""
    function = call.get("function") if isinstance(call, dict) else None
    if not (isinstance(function, dict) and "arguments" in function):
        return call
    return call | {"function": function | {"arguments": from_json_text(function["arguments"])}}


def _message_text(content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise TypeError(f"a message's content must be text, got {content!r:.40}")
