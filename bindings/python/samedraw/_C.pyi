from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from threading import Lock
from typing import Any, TypeVar

from torch import Tensor
from torch.distributed import ProcessGroup

from samedraw.lists import Lists

_T = TypeVar("_T")

version: str
fields: list[tuple[str, str, Any, str, str]]
logprobs_modes: list[str]
filters: list[str]

def cuda_archs() -> list[int]: ...
def supported_isas() -> list[str]: ...
def active_isa() -> str: ...
def set_isa(name: str, /) -> None: ...
def derive_seed(parts: tuple[object, ...], /) -> int: ...
def new_prompt_hash(prompt: object, output: object, /) -> int | None: ...
def plain_tensor(value: _T, name: str, /) -> _T: ...

class Params:
    @staticmethod
    def read(fields: dict[str, Any], /) -> Params: ...
    def get(self, name: str, /) -> Any: ...
    def seed_for_completion(self, index: int, /) -> int | None: ...

class Output:
    def __init__(self, saved: bytes, /) -> None: ...
    def to_bytes(self) -> bytes: ...
    def snapshot(self) -> Output: ...
    def device(self) -> str: ...
    def req_ids(self) -> list[str | None]: ...
    # A tensor, or None for an array that no request asked for.
    def array(self, name: str, /) -> Any: ...
    def named_offsets(self) -> list[int]: ...
    def vocab_offsets(self) -> list[int]: ...
    def kept_offsets(self) -> list[int]: ...
    def read_on_device(self, read: Callable[[], _T], /) -> _T: ...
    def padded(self) -> Output: ...
    def tolists(self) -> Lists: ...

class Scores:
    def array(self, name: str, /) -> Any: ...

class Batch: ...

# Arguments typed `object` are checked by the extension.
class Watermark:
    def __init__(
        self,
        key: object,
        scheme: object,
        context_width: object,
        max_history: object,
        search_prompt: object,
        /,
    ) -> None: ...
    @property
    def key(self) -> int: ...
    def detect(self, token_ids: object, prompt: object, /) -> tuple[float, int, float]: ...

class Runner:
    def __init__(self, options: dict[str, Any], /) -> None: ...
    def add_request(
        self, req_id: str, prompt: object, params: Params, output: object, /
    ) -> int | None: ...
    def remove_request(self, req_id: str, /) -> None: ...
    def fail_request(self, req_id: str, message: bytes) -> None: ...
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
        batch_processor: object,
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
        batch_processor: object,
        /,
    ) -> Output: ...
    def propose(
        self,
        req_ids: object,
        logits: Tensor,
        drafts: Tensor | None,
        grammar_bitmask: Tensor | None,
        batch_processor: object,
        /,
    ) -> Output: ...
    def prepare_proposal(self, req_ids: object, max_drafts: int, /) -> Batch: ...
    def append(self, req_ids: object, token_ids: Tensor, counts: Tensor | None, /) -> None: ...
    def truncate(self, req_id: str, output_len: int, /) -> None: ...
    def score_prompt(self, req_id: str, logits: Tensor, start: int, /) -> None: ...
    def trace(
        self, req_id: str, logits: Tensor, grammar_bitmask: Tensor | None, /
    ) -> list[tuple[str, Tensor]]: ...
    def output_token_ids(self, req_id: str, /) -> list[int]: ...
    def reserve(self) -> None: ...
    def seed(self) -> int: ...
    def size(self) -> int: ...
    def contains(self, req_id: object, /) -> bool: ...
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
    failed_rows: object,
    /,
) -> Output: ...
def sample_columns(
    options: dict[str, Any],
    logits: Tensor,
    columns: dict[str, list[Any]],
    own: list[dict[str, Any]],
    prompts: object,
    outputs: object,
    positions: object,
    grammar_bitmask: Tensor | None,
    failed_rows: object,
    /,
) -> Output: ...
def score(
    options: dict[str, Any],
    blocks: list[Tensor],
    token_ids: Tensor,
    temperatures: Tensor | None,
    kept_ids: Tensor | None,
    kept_offsets: Tensor | None,
    on_device: list[bool],
    top_n: int,
    named_token_ids: list[int],
    raw_logits: bool,
    stats: Tensor | None,
    group: Group | None,
    columns: int,
    /,
) -> tuple[Scores, int]: ...
def score_gradient(
    options: dict[str, Any],
    blocks: list[Tensor],
    first_id: int,
    columns: int,
    out: Tensor,
    stats: Tensor,
    kept_ids: Tensor | None,
    kept_offsets: Tensor | None,
    raw_logits: bool,
    by_logprob: Tensor | None,
    by_entropy: Tensor | None,
    num_others: int,
    other_ids: Tensor | None,
    by_others: Tensor | None,
    by_others_total: Tensor | None,
    /,
) -> None: ...
def int32_from(value: object, name: str, /) -> int: ...
def token_ids_from(ids: object, name: str, /) -> list[int]: ...

row_stats_words: int

class Group:
    def __init__(self, host: ProcessGroup, on_device: ProcessGroup, device: str, /) -> None: ...
    def traffic(self) -> tuple[int, int, int]: ...
    def abandon(self, error: bytes, refused: bool, error_type: str, /) -> None: ...
    def gather(self, out: Output, dst: int | None, /) -> Output | None: ...
    def gather_requests(
        self,
        runner: Runner | None,
        req_ids: object,
        drafts: object,
        added: list[tuple[str, object, Params | str, object]],
        removed: object,
        stride: int | None,
        dst: int,
        grammar_bitmask: Tensor | None,
        fail: bool,
        /,
    ) -> tuple[Any, ...] | None: ...
    def scatter(
        self, out: Output | None, per_rank: object, src: int, errors: Sequence[dict[str, str]], /
    ) -> Output: ...

class Turn:
    def __init__(self, lock: Lock, inner: AbstractContextManager[None], /) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> bool | None: ...

# It has Runner's methods, though it is no subclass at run time.
class ShardedRunner(Runner):
    def __init__(
        self, options: dict[str, Any], group: Group, layout: str, lockstep: bool, /
    ) -> None: ...
    def note_refused_call(self) -> None: ...
    def owner(self, req_id: str, /) -> int: ...

def merge(parts: list[Output], /) -> Output: ...
def split(out: Output, req_ids_per_rank: object, /) -> list[Output]: ...
