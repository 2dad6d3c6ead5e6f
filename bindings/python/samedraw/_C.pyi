from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from samedraw.lists import Lists

version: str
built_for_torch: str
nccl: bool
fields: list[tuple[str, str, Any, str, str]]
logprobs_modes: list[str]
filters: list[str]

def cuda_archs() -> list[int]: ...
def supported_isas() -> list[str]: ...
def active_isa() -> str: ...
def set_isa(name: str, /) -> None: ...

class Params:
    def __init__(self, fields: dict[str, Any], /) -> None: ...
    def get(self, name: str, /) -> Any: ...
    def seed_for_completion(self, index: int, /) -> int | None: ...

class Output:
    def req_ids(self) -> list[str | None]: ...
    # A tensor, or None for an array that no request asked for.
    def array(self, name: str, /) -> Any: ...
    def named_offsets(self) -> list[int]: ...
    def vocab_offsets(self) -> list[int]: ...
    def kept_offsets(self) -> list[int]: ...
    def tolists(self) -> Lists: ...

class Scores:
    def array(self, name: str, /) -> Any: ...

class Batch: ...

# Arguments typed `object` are checked by the extension.
class Runner:
    def __init__(self, options: dict[str, Any], /) -> None: ...
    def add_request(
        self, req_id: str, prompt: object, params: Params, output: object, /
    ) -> None: ...
    def remove_request(self, req_id: str, /) -> None: ...
    def step(
        self,
        req_ids: object,
        logits: Tensor,
        grammar_bitmask: Tensor | None,
        drafts: object,
        num_drafts: object,
        logprobs_width: int | None,
        commit: bool,
        out: Output | None,
        /,
    ) -> Output: ...
    def prepare(
        self,
        req_ids: object,
        drafts: object,
        num_drafts: object,
        logprobs_width: int | None,
        out: Output | None,
        /,
    ) -> Batch: ...
    def run(
        self,
        batch: Batch,
        logits: Tensor,
        grammar_bitmask: Tensor | None,
        drafts: Tensor | None,
        commit: bool,
        out: Output | None,
        /,
    ) -> Output: ...
    def append(self, req_ids: object, token_ids: Tensor, counts: Tensor | None, /) -> None: ...
    def truncate(self, req_id: str, output_len: int, /) -> None: ...
    def score_prompt(self, req_id: str, logits: Tensor, start: int, /) -> None: ...
    def trace(
        self, req_id: str, logits: Tensor, grammar_bitmask: Tensor | None, /
    ) -> list[tuple[str, Tensor]]: ...
    def output_token_ids(self, req_id: str, /) -> list[int]: ...
    def seed(self) -> int: ...
    def size(self) -> int: ...
    def contains(self, req_id: str, /) -> bool: ...
    def memory_bytes(self) -> int: ...
    def scratch_bytes(self) -> int: ...

def sample(
    options: dict[str, Any],
    logits: Tensor,
    params: Sequence[Params],
    prompts: object,
    outputs: object,
    positions: object,
    grammar_bitmask: Tensor | None,
    logprobs_width: int | None,
    /,
) -> Output: ...
def score(
    options: dict[str, Any],
    blocks: list[Tensor],
    token_ids: NDArray[Any],
    temperatures: NDArray[Any] | None,
    top_n: int,
    named_token_ids: object,
    kept_ids: NDArray[Any] | None,
    kept_offsets: NDArray[Any] | None,
    raw_logits: bool,
    /,
) -> Scores: ...
