"""Sampling for requests over time."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor

from samedraw import _C
from samedraw._tensors import plain
from samedraw.errors import DeviceUnavailableError
from samedraw.output import Output
from samedraw.params import SamplingParams, native_params
from samedraw.watermark import Watermark, native_watermark

TokenIds = Iterable[int] | Tensor
Drafts = Mapping[str, TokenIds] | Tensor
DraftCounts = Sequence[int] | Mapping[str, int]
BatchProcessor = Callable[[Tensor], Tensor]


class Batch(NamedTuple):
    """A step that `Runner.prepare` or `prepare_proposal` has checked and uploaded."""

    native: _C.Batch
    """The extension's own object, which only its runner reads."""
    draft_token_ids: Tensor | None
    """The tensor of drafts that `prepare` was given, if any."""

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle or copy a Batch: only its own runner can run it")


def device_name(device: str | torch.device) -> str:
    """Return "cpu" or "cuda:N", where a plain "cuda" is the current GPU."""
    name = str(device)
    if name.startswith("cuda") and torch.version.cuda is None:
        raise DeviceUnavailableError(
            f"device '{name}' is not available: this torch was built without CUDA"
        )
    if name == "cuda" and torch.cuda.is_available():
        return f"cuda:{torch.cuda.current_device()}"
    return "cpu" if name == "cpu:0" else name


class Runner:
    """Holds requests' parameters and histories, and samples their next tokens.

    A bad call raises before any state changes. Calls from several threads are serialised.

    Args:
        vocab_size: Columns of the logits past this many are padding.
        max_num_reqs: How many requests the runner can hold at once.
        device: "cpu", "cuda" or "cuda:N". Tensors that are passed in must be there.
        eos_token_ids: Tokens that end a request, unless it has `ignore_eos`.
        seed: A request that has no seed of its own gets one from this seed and its id. If this is
            None, such a request gets a new seed each time that it is added.
        stop: False leaves stopping to the engine: only an error ends a request.
        max_model_len: The most tokens in a request's prompt and output.
        think_start_ids: The marker that starts a model's thinking, for the thinking controls.
        think_end_ids: The marker that ends it.
        think_closing_ids: A longer phrase to force, which ends with that marker.
        memory_limit: The bytes that one request may hold, for its parameters, its history, its
            prompt's scores and one row of results. By default 1 GiB.
        watermark: Marks every request that is not greedy, unless it has `watermark=False`.
        on_nan: What a NaN among a row's logits does. "fail" ends that request with an error, and
            "mask" samples from the other tokens.
    """

    def __init__(
        self,
        vocab_size: int,
        max_num_reqs: int = 256,
        device: str | torch.device = "cpu",
        eos_token_ids: TokenIds | int | None = (),
        seed: int | None = None,
        *,
        stop: bool = True,
        max_model_len: int = 2**20,
        think_start_ids: TokenIds | None = (),
        think_end_ids: TokenIds | None = (),
        think_closing_ids: TokenIds | None = (),
        memory_limit: int | None = None,
        watermark: Watermark | None = None,
        on_nan: Literal["fail", "mask"] = "fail",
    ) -> None:
        options = runner_options(
            vocab_size,
            max_num_reqs=max_num_reqs,
            device=device,
            eos_token_ids=eos_token_ids,
            seed=seed,
            stop=stop,
            max_model_len=max_model_len,
            think_start_ids=think_start_ids,
            think_end_ids=think_end_ids,
            think_closing_ids=think_closing_ids,
            memory_limit=memory_limit,
            watermark=watermark,
            on_nan=on_nan,
        )
        self._native = self._make_native(options)
        self.vocab_size: int = int(vocab_size)
        """The number of tokens in the vocabulary."""
        self.max_num_reqs: int = int(max_num_reqs)
        """How many requests it can hold at once."""
        self.device: torch.device = torch.device(options["device"])
        """Where it samples."""

    def _make_native(self, options: dict[str, Any]) -> _C.Runner:
        return _C.Runner(options)

    @property
    def seed(self) -> int | None:
        """The seed that the runner was given, if any."""
        return self._native.seed()

    def seed_of(self, req_id: str) -> int:
        """Return a request's seed, in [0, 2**64). Pass that as `seed` to repeat its draws."""
        return self._native.seed_of(req_id)

    def __len__(self) -> int:
        return self._native.size()

    def __bool__(self) -> bool:
        return True  # Or `__len__` would make an empty runner false.

    def __contains__(self, req_id: object) -> bool:
        return self._native.contains(req_id)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"cannot pickle or copy a {type(self).__name__}: add its requests to a new one, "
            "with their output_token_ids"
        )

    def add_request(
        self,
        req_id: str,
        prompt_token_ids: TokenIds,
        params: SamplingParams,
        output_token_ids: TokenIds | None = (),
    ) -> None:
        """Add a request. Adding one again with its output and seed resumes it, on any runner."""
        self._native.add_request(req_id, prompt_token_ids, native_params(params), output_token_ids)

    def remove_request(self, req_id: str) -> None:
        """Free a request's slot and memory."""
        self._native.remove_request(req_id)

    def fail_request(self, req_id: str, message: str) -> None:
        """End a request with "error" at its next step, with `message` in `Lists.errors`.

        That holds whether or not it had finished. `truncate` undoes it, as it does any ending.
        """
        if not isinstance(message, str):
            raise TypeError(f"message must be a str, got {type(message).__name__}")
        self._native.fail_request(req_id, message.encode(errors="backslashreplace"))

    def step(
        self,
        req_ids: Sequence[str | None],
        logits: Tensor,
        grammar_bitmask: Tensor | None = None,
        *,
        draft_token_ids: Drafts | None = None,
        num_drafts: DraftCounts | None = None,
        logprobs_width: int | None = None,
        commit: bool = True,
        out: Output | None = None,
        batch_processor: BatchProcessor | None = None,
    ) -> Output:
        """Sample the next token of any requests, in any order.

        Args:
            req_ids: A request id for each row, or None for an idle row.
            logits: fp32, bf16 or fp16 `[rows, vocab_size or more]`. They are never written.
            grammar_bitmask: int32 `[rows, ceil(vocab_size / 32) or more]`; a 1 bit allows a token.
            draft_token_ids: Drafts to verify, by request id or as a tensor `[entries, d]`. A
                request with d drafts has d + 1 consecutive rows.
            num_drafts: How many of each row of that tensor count.
            logprobs_width: The top n that `logprobs_tensors` has room for.
            commit: False samples and changes no state.
            out: An earlier output to overwrite, in place if its size is right.
            batch_processor: Gets all rows after the edits, as fp32 `[rows, vocab_size]` on the
                runner's device, and returns the rows to filter and draw from.
        """
        native = self._native.step(
            req_ids,
            logits,
            grammar_bitmask,
            draft_token_ids,
            num_drafts,
            logprobs_width,
            commit,
            _unwrap(out),
            batch_processor,
        )
        return Output(native) if out is None else out

    def prepare(
        self,
        req_ids: Sequence[str | None],
        *,
        draft_token_ids: Drafts | None = None,
        num_drafts: DraftCounts | None = None,
        logprobs_width: int | None = None,
        out: Output | None = None,
    ) -> Batch:
        """Do the host's half of `step`: check it, make room and upload it to fixed buffers.

        Call this before each replay of a captured `run`, with that run's output as `out`, which
        then describes this batch.
        """
        native = self._native.prepare(
            req_ids, draft_token_ids, num_drafts, logprobs_width, _unwrap(out)
        )
        return Batch(native, draft_token_ids if isinstance(draft_token_ids, Tensor) else None)

    def run(
        self,
        batch: Batch,
        logits: Tensor,
        grammar_bitmask: Tensor | None = None,
        *,
        draft_token_ids: Tensor | None = None,
        commit: bool = True,
        out: Output | None = None,
        batch_processor: BatchProcessor | None = None,
    ) -> Output:
        """Do the device's half of `step`. It only launches, so a CUDA graph can capture it."""
        if not isinstance(batch, Batch):
            raise TypeError(f"batch must come from prepare, got {type(batch).__name__}")
        drafts = batch.draft_token_ids if draft_token_ids is None else draft_token_ids
        native = self._native.run(
            batch.native, logits, grammar_bitmask, drafts, commit, _unwrap(out), batch_processor
        )
        return Output(native) if out is None else out

    def propose(
        self,
        req_ids: Sequence[str | None] | Batch,
        draft_logits: Tensor,
        draft_token_ids: Tensor | None = None,
        *,
        grammar_bitmask: Tensor | None = None,
        batch_processor: BatchProcessor | None = None,
    ) -> Tensor:
        """Return the token that each request would draw from a drafter's logits, as int32 `[rows]`.

        The draw has the request's own parameters, and the noise that will verify its position. No
        state changes. An idle row gives 0, and so does a finished request's.

        Args:
            req_ids: As for `step`, or a batch from `prepare_proposal`.
            draft_logits: A row for each of `req_ids`, as `step` takes them.
            draft_token_ids: The drafts so far, `[rows, d]`, which count as output. A row ends at
                its first id outside the vocabulary, so pad with -1.
            grammar_bitmask: As for `step`.
            batch_processor: As for `step`.
        """
        requests = req_ids.native if isinstance(req_ids, Batch) else req_ids
        native = self._native.propose(
            requests, draft_logits, draft_token_ids, grammar_bitmask, batch_processor
        )
        return Output(native).sampled_token_ids[:, 0]

    def prepare_proposal(self, req_ids: Sequence[str | None], max_drafts: int) -> Batch:
        """Do the host's half of `propose`, for up to `max_drafts` earlier drafts.

        A CUDA graph can capture `propose` of the result. Call this once before each round of
        replays, after the step that precedes them.
        """
        return Batch(self._native.prepare_proposal(req_ids, max_drafts), None)

    def append(
        self, req_ids: Sequence[str | None], token_ids: Tensor, counts: Tensor | None = None
    ) -> None:
        """Commit tokens that were chosen elsewhere: the first `counts[i]` of row i, or all.

        Tokens after one that ends the request are dropped. An id outside the vocabulary raises on
        the CPU. On a GPU, where the host does not wait to see it, it fails its request.
        """
        token_ids = plain(token_ids, "token_ids")
        if counts is not None and not (isinstance(counts, Tensor) and counts.dim() == 1):
            raise TypeError("counts must be a torch.Tensor with one dimension")
        counts = _C.plain_tensor(counts, "counts")
        rows = token_ids[:, None] if token_ids.dim() == 1 else token_ids
        self._native.append(req_ids, rows, None if counts is None else counts[None])

    def truncate(self, req_id: str, output_len: int) -> None:
        """Roll back, as if the request were added with its first `output_len` output tokens."""
        self._native.truncate(req_id, output_len)

    def score_prompt(self, req_id: str, logits: Tensor, start: int = 0) -> None:
        """Take the logits at prompt positions `start` onward, in any chunks, for `prompt_logprobs`.

        The row at position i scores prompt token i + 1. The scores arrive with the first token.
        """
        self._native.score_prompt(req_id, logits, start)

    def trace(
        self, req_id: str, logits: Tensor, grammar_bitmask: Tensor | None = None
    ) -> list[tuple[str, Tensor]]:
        """Return each stage that applies to one row, with the logits after it, on the CPU.

        They are divided by the temperature once that has applied, and removed tokens are -inf.
        No state changes. A finished request has no stages.
        """
        bitmask = None if grammar_bitmask is None else _one_row(grammar_bitmask, "grammar_bitmask")
        return self._native.trace(req_id, _one_row(logits, "logits"), bitmask)

    def output_token_ids(self, req_id: str) -> list[int]:
        """Return a request's output so far. This waits for the device."""
        return self._native.output_token_ids(req_id)

    def reserve(self) -> None:
        """Take now all the scratch memory that any request could need, and keep it.

        Without this call, a GPU's scratch memory grows and shrinks with what the steps need.
        """
        self._native.reserve()

    def memory_bytes(self) -> int:
        """Return the size of the slot tables and of the requests' parameters and histories."""
        return self._native.memory_bytes()

    def scratch_bytes(self) -> int:
        """Return the size of the scratch memory, most of which is per thread or thread block."""
        return self._native.scratch_bytes()


_DEFAULTS = {name: given.default for name, given in inspect.signature(Runner).parameters.items()}


def runner_options(vocab_size: int, **given: Any) -> dict[str, Any]:
    """Return `Runner`'s arguments as the extension takes them, with the defaults filled in."""
    for name in given.keys() - _DEFAULTS.keys():
        raise TypeError(f"unknown argument {name!r}; a Runner takes {', '.join(_DEFAULTS)}")
    options: dict[str, Any] = _DEFAULTS | given | {"vocab_size": vocab_size}
    options["device"] = device_name(options["device"])
    options["watermark"] = native_watermark(options["watermark"])
    if isinstance(options["eos_token_ids"], Integral):
        options["eos_token_ids"] = [options["eos_token_ids"]]
    return options


def _unwrap(out: Output | None) -> _C.Output | None:
    if out is None:
        return None
    if not isinstance(out, Output):
        raise TypeError(f"out must be the Output of an earlier step, got {type(out).__name__}")
    out._will_change()
    return out._native


def _one_row(tensor: Tensor, name: str) -> Tensor:
    tensor = _C.plain_tensor(tensor, name)
    return tensor[None] if isinstance(tensor, Tensor) and tensor.dim() == 1 else tensor
