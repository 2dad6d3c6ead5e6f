"""What a run holds: the server, the probes and the replies, in one form for all engines.

These are also the lines of a saved run, so a change here must still read every earlier file.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

MASKED = -9999.0
"""Stands for a logprob of -inf, which JSON cannot hold."""

TokenId = Annotated[int, Field(ge=0, lt=2**20)]
Row = dict[TokenId, FiniteFloat]
"""The logprobs that a server showed at one position."""
Engine = Literal["vllm", "sglang", "llama.cpp"]
Closure = Literal["allowed_token_ids", "logit_bias"]
Mode = Literal[
    "raw_logprobs", "raw_logits", "tempered_logprobs", "processed_logprobs", "processed_logits"
]


class CheckError(ValueError):
    """A server or a saved run could not be checked. That says nothing about its sampling."""


class Server(BaseModel):
    """What a server was found to offer."""

    url: str
    engine: Engine
    model: str
    needs_key: bool = False
    has_samedraw: bool = False
    replays: bool = False
    """Whether its noise is samedraw's, so that each seeded draw can be replayed."""
    mode: Mode = "raw_logprobs"
    """What its logprobs mean, unless a request says otherwise."""
    top: int = 20
    """How many top logprobs a probe asks for."""
    names_tokens: bool = False
    """Whether a request can name the tokens whose logprobs it wants."""
    closure: Closure | None = None
    """The field that confines a reply to a few tokens."""
    replicas: int = 1
    passage: list[TokenId] = []
    """The text that prompts are cut from."""
    words: dict[TokenId, str] = {}
    """The closed vocabulary: common tokens, each with its text if the server gave that."""
    eos: TokenId | None = None


class WrongRule(BaseModel):
    """A fault that a probe can tell from right sampling."""

    cause: str
    changes: dict[str, Any] = {}
    """The parameters that a server with this fault would seem to have been sent."""
    extra_kept: int = 0
    """How many tokens too many its filters would keep."""


class Probe(BaseModel):
    """One request."""

    name: str
    check: str
    prompt: list[TokenId] = []
    params: dict[str, Any] = {}
    """Fields of `SamplingParams`, as JSON has them."""
    closed: list[TokenId] = []
    """The only tokens that the reply may hold. An open probe has none."""
    mode: Mode = "raw_logprobs"
    route: Literal["native", "completions", "chat"] = "native"
    """The native route is the one on which an engine shows the most."""
    stream: bool = False
    n: int = 1
    stop: str | None = None
    scores_prompt: bool = False
    replica: int | None = None
    wrong_rules: list[WrongRule] = []
    """Until the first of these is ruled out, the probe's check has shown nothing."""
    repeats: str | None = None
    """The name of an earlier probe that was the same in every way."""
    rescores: bool = False
    """Whether it only fetches the model's own logprobs along another reply's tokens."""


class Choice(BaseModel):
    """One completion."""

    tokens: list[TokenId] = []
    logprobs: list[FiniteFloat] = []
    rows: list[Row] = []
    """The top or named logprobs. The drawn token is there only if it is one of those."""
    text: str = ""
    finish: str | None = None
    prompt_length: Annotated[int, Field(ge=0, lt=2**16)] = 0
    prompt_rows: list[Row] = []
    """One for each token of a scored prompt. The first is empty."""


class Request(BaseModel):
    """A probe as one engine takes it."""

    path: str
    body: dict[str, Any] | None = None
    headers: dict[str, str] = {}


class Exchange(BaseModel):
    """A probe with its completions, or with the server's error."""

    probe: Probe
    request: Request
    status: int = 200
    error: str = ""
    choices: list[Choice] = []


@dataclass
class Run:
    server: Server
    seed: int
    exchanges: list[Exchange] = field(default_factory=list)
    unfinished: str | None = None
    """Why the run ended before all its probes were answered."""


def first_problem(error: ValidationError) -> str:
    """Say where data fails its model. The value is left out, since it might hold a secret."""
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {problem['msg']}" if place else problem["msg"]
