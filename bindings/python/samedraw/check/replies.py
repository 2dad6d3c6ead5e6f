"""Read a server's replies: OpenAI's forms, whole or streamed, and that of SGLang's /generate."""

from __future__ import annotations

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from samedraw.check.client import Client, Response
from samedraw.check.records import (
    MASKED,
    CheckError,
    Choice,
    Exchange,
    Probe,
    Request,
    Row,
    Server,
    TokenId,
    first_problem,
)

_Model = TypeVar("_Model", bound=BaseModel)
_Triple = tuple[float | None, int, Any]  # SGLang's logprob, token id and text.
# A token's name, its logprob, and its row.
_Entry = tuple[str, float | None, dict[str, float | None] | None]
_ID_PREFIX = "token_id:"
_MOST_TOKENS = 128  # Twice as many as any probe asks for.


class _Token(BaseModel):
    id: int | None = None
    token: str = ""
    logprob: float | None = None
    top_logprobs: list[_Token] = []

    @property
    def name(self) -> str:
        """llama-server gives an id beside the text, which is spelled here as vLLM would."""
        return self.token if self.id is None else f"{_ID_PREFIX}{self.id}"


class _Logprobs(BaseModel):
    """Chat's form is `content`, and that of completions is the other three."""

    content: list[_Token] | None = None
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] = []

    def entries(self) -> list[_Entry]:
        if self.content is None:
            return list(zip(self.tokens, self.token_logprobs, self.top_logprobs, strict=False))
        return [
            (one.name, one.logprob, {top.name: top.logprob for top in one.top_logprobs})
            for one in self.content
        ]


class _Message(BaseModel):
    content: str | None = None


class _Part(BaseModel):
    """A completion, or a streamed piece of one."""

    index: int = 0
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[TokenId] | None = None
    prompt_logprobs: list[dict[int, _Token] | None] | None = None


class _Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Body(BaseModel):
    choices: list[_Part] = []
    usage: _Usage | None = None
    error: Any = None
    tokens: list[TokenId] = []


class _Finish(BaseModel):
    type: str


class _Meta(BaseModel):
    finish_reason: _Finish | None = None
    output_token_logprobs: list[_Triple] = []
    output_top_logprobs: list[list[_Triple] | None] | None = None
    output_token_ids_logprobs: list[list[_Triple] | None] | None = None
    input_token_logprobs: list[_Triple] = []
    input_top_logprobs: list[list[_Triple] | None] | None = None


class _Generated(BaseModel):
    text: str
    output_ids: list[int]
    meta_info: _Meta


class _Problem(BaseModel):
    message: str | None = None
    error: _Problem | str | None = None


class Reader:
    """Turns one server's responses into records."""

    def __init__(self, client: Client, server: Server) -> None:
        self._client, self._server = client, server

    def exchange(self, probe: Probe, request: Request, response: Response) -> Exchange:
        exchange = Exchange(probe=probe, request=request, status=response.status)
        if response.status != 200:
            exchange.error = error_message(self._client, response)
            return exchange
        try:
            if request.path == "/generate":
                choices = [_generated(probe, _Generated.model_validate_json(response.body))]
            else:
                events = self._events(response.body) if probe.stream else [response.body]
                bodies = [_Body.model_validate_json(event) for event in events or [b""]]
                if failed := [event for event, b in zip(events, bodies, strict=True) if b.error]:
                    return self.exchange(probe, request, Response(500, failed[0]))
                choices = self._choices(probe, bodies)
                if self._has_gaps(probe, bodies[-1], choices):
                    exchange.error = "it leaves out tokens that end in the middle of a character"
                    return exchange
            exchange.choices = [Choice.model_validate(vars(choice)) for choice in choices]
        except ValidationError as error:
            raise unreadable(self._client, request, error) from None
        for choice in exchange.choices:
            choice.text = self._client.without_key(choice.text)
            choice.finish = choice.finish and self._client.quote(choice.finish)
            del choice.tokens[_MOST_TOKENS:], choice.logprobs[_MOST_TOKENS:]
            del choice.rows[_MOST_TOKENS:]
            self._trim_rows(probe, choice)
        return exchange

    def token_ids(self, request: Request, response: Response) -> list[int]:
        """Read the reply to `Dialect.tokenize`."""
        body = parse(self._client, _Body, request, response)
        return (body.choices[0].prompt_token_ids or []) if body.choices else body.tokens

    def _events(self, body: bytes) -> list[bytes]:
        events = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
        if events[-1:] != [b"[DONE]"]:
            raise CheckError(f"{self._client.url} cut a streamed reply short, with no [DONE]")
        return events[:-1]

    def _choices(self, probe: Probe, bodies: list[_Body]) -> list[Choice]:
        parts: dict[int, list[_Part]] = {}
        for body in bodies:
            for part in body.choices:
                parts.setdefault(part.index, []).append(part)
        choices = [self._choice(parts[index]) for index in sorted(parts)]
        if probe.route == "chat":
            length = max((body.usage.prompt_tokens for body in bodies if body.usage), default=0)
            for choice in choices:
                choice.prompt_length = length
        return choices

    def _has_gaps(self, probe: Probe, body: _Body, choices: list[Choice]) -> bool:
        """Whether tokens are missing. llama-server gives one entry for a character's tokens."""
        if self._server.engine != "llama.cpp" or probe.closed or not (body.usage and choices):
            return False
        return body.usage.completion_tokens > len(choices[0].tokens)

    def _choice(self, parts: list[_Part]) -> Choice:
        choice = Choice()
        entries = [entry for part in parts if part.logprobs for entry in part.logprobs.entries()]
        for part in parts:
            message = part.message or part.delta or _Message(content=part.text)
            choice.text += message.content or ""
            choice.finish = part.finish_reason or choice.finish
            choice.tokens += part.token_ids or []
            for row in part.prompt_logprobs or []:
                choice.prompt_rows.append({i: _value(e.logprob) for i, e in (row or {}).items()})
        if not choice.tokens:
            choice.tokens = [i for name, _, _ in entries if (i := self._id(name)) is not None]
        for _, logprob, top in entries:
            choice.logprobs.append(_value(logprob))
            shown = {self._id(name): _value(value) for name, value in (top or {}).items()}
            choice.rows.append({i: value for i, value in shown.items() if i is not None})
        return choice

    def _id(self, name: str) -> int | None:
        """The id in a token's name. SGLang gives only its text, which the closed words have."""
        digits = name.removeprefix(_ID_PREFIX)
        if digits != name and digits.isdecimal() and len(digits) < 10:
            return int(digits)
        text = name.strip()
        return next((i for i, word in self._server.words.items() if word.strip() == text), None)

    def _trim_rows(self, probe: Probe, choice: Choice) -> None:
        """Leave in each row only what it would hold whichever token had been drawn."""
        for position, (token, row) in enumerate(zip(choice.tokens, choice.rows, strict=False)):
            if len(row) > self._server.top and not (probe.closed and self._server.names_tokens):
                row.pop(token, None)
            if probe.closed:
                choice.rows[position] = {i: row[i] for i in probe.closed if i in row}


def parse(client: Client, model: type[_Model], request: Request, response: Response) -> _Model:
    """Read a reply without which the run cannot go on."""
    if response.status != 200:
        message = error_message(client, response)
        raise CheckError(f"{client.url}{request.path} answered {response.status}: {message}")
    try:
        return model.model_validate_json(response.body)
    except ValidationError as error:
        raise unreadable(client, request, error) from None


def unreadable(client: Client, request: Request, error: ValidationError) -> CheckError:
    problem = client.quote(first_problem(error))
    return CheckError(f"{client.url}{request.path} sent a reply that cannot be read: {problem}")


def error_message(client: Client, response: Response) -> str:
    try:
        problem = _Problem.model_validate_json(response.body)
    except ValidationError:
        problem = _Problem()
    inner = problem.error.message if isinstance(problem.error, _Problem) else problem.error
    return client.quote(inner or problem.message or response.body.decode(errors="replace"))


def _generated(probe: Probe, reply: _Generated) -> Choice:
    meta = reply.meta_info
    shown = meta.output_token_ids_logprobs if probe.closed else meta.output_top_logprobs
    choice = Choice(
        tokens=reply.output_ids,
        logprobs=[_value(value) for value, _, _ in meta.output_token_logprobs],
        rows=[_row(triples) for triples in shown or []],
        text=reply.text,
        finish=meta.finish_reason.type if meta.finish_reason else None,
    )
    if probe.scores_prompt:
        places = zip(meta.input_token_logprobs, meta.input_top_logprobs or [], strict=False)
        choice.prompt_rows = [_row(top and [*top, own]) for own, top in places]
    return choice


def _row(triples: list[_Triple] | None) -> Row:
    return {token: _value(value) for value, token, _ in triples or []}


def _value(value: float | None) -> float:
    return MASKED if value is None or value < MASKED else value
