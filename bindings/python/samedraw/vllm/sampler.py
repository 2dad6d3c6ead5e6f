"""A stateless stand-in for V1's `Sampler`, for plugins that sample on the host."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1 import outputs

import samedraw
from samedraw import _C, Output
from samedraw._adapter import read_on_nan
from samedraw._brief import brief
from samedraw.runner import runner_options
from samedraw.sampling import plain_logits
from samedraw.vllm import thinking
from samedraw.vllm.logprobs import score, to_tensors
from samedraw.vllm.metadata import Batch, read_batch, read_bitmask, read_markers, unreadable_part
from samedraw.vllm.params import EXTRAS, plugins_controls
from samedraw.vllm.support import logger

_SEED_LIMIT = 2**63 - 1


@dataclass
class SamplerOutput(outputs.SamplerOutput):  # type: ignore[misc]
    """vLLM's output, and 0 in `num_sampled` for each row that failed."""

    sampled_token_ids: torch.Tensor
    logprobs_tensors: outputs.LogprobsTensors | None
    num_sampled: torch.Tensor


class Sampler(torch.nn.Module):
    """Call it as `sampler(logits, sampling_metadata)`.

    A batch with a custom logits processor goes to `fallback`, which by default is vLLM's own V1
    `Sampler`. So does one with a thinking budget, unless the call has `requests`.

    Args:
        logprobs_mode: Which distribution is reported, as in `SamplingParams`.
        use_fp64_gumbel: vLLM's argument. It must be False, since samedraw has one kind of noise.
        fallback: The sampler for the batches that this one passes on.
        tokenizer: Turns bad words and DRY breakers in `extra_args` into ids.
        vocab_size: Columns past this many are padding. By default it is that of the model whose
            worker vLLM is building, and outside a worker every column is a token.
        on_error: A row that fails raises RuntimeError. With "fail" it has 0 in `num_sampled`.
        on_nan: As for `Runner`.
    """

    def __init__(
        self,
        logprobs_mode: str = "raw_logprobs",
        use_fp64_gumbel: bool = False,
        *,
        fallback: Any = None,
        tokenizer: Any = None,
        vocab_size: int | None = None,
        on_error: Literal["raise", "fail"] = "raise",
        on_nan: Literal["fail", "mask"] = "fail",
    ) -> None:
        super().__init__()
        if use_fp64_gumbel:
            raise ValueError("use_fp64_gumbel cannot be honoured: samedraw has one kind of noise")
        if on_error not in ("raise", "fail"):
            raise ValueError(f"on_error must be 'raise' or 'fail', got {brief(on_error)}")
        self._on_error = on_error
        self._on_nan = read_on_nan(on_nan, "on_nan")
        config = get_current_vllm_config_or_none()
        model = config and config.model_config
        self._vocab_size = vocab_size or (model and model.get_vocab_size())
        self._max_model_len = model and model.max_model_len
        self.logprobs_mode: str = samedraw.SamplingParams(logprobs_mode=logprobs_mode).logprobs_mode
        """Which distribution is reported."""
        self.use_fp64_gumbel: bool = False
        """Only vLLM's own code reads this."""
        self.fallback: Any = fallback
        """The sampler for the batches that this one passes on."""
        self.tokenizer: Any = tokenizer
        """Turns bad words and DRY breakers in `extra_args` into ids."""
        # The last call's requests, by the `id` of their parameters. An entry has those parameters,
        # so that the id is not reused, and their controls or the reason for refusing them.
        self._controls: dict[int, tuple[object, dict[str, Any] | str]] = {}

    def forward(
        self,
        logits: torch.Tensor,
        sampling_metadata: Any,
        predict_bonus_token: bool = False,
        logprobs_mode_override: str | None = None,
        *,
        requests: Sequence[Any] | None = None,
        seeds: Sequence[int | None] | torch.Tensor | None = None,
        positions: Sequence[int] | torch.Tensor | None = None,
    ) -> Any:
        """Sample one token per row.

        `requests` has each row's `CachedRequestState`, or None for padding. Any object with its
        `sampling_params`, `prompt_token_ids` and `output_token_ids` will do. That applies
        samedraw's controls in `extra_args`, and gives a seeded request a `Runner`'s tokens.

        `seeds` (None for a row without one) and `positions` (len(prompt) + len(output) - 1) do only
        the latter. Other rows take a fresh seed each step from vLLM's generators.
        """
        metadata, num_rows = sampling_metadata, logits.shape[0]
        if (seeds is None) != (positions is None):
            raise ValueError("seeds and positions must be given together")
        states = [None] * num_rows if requests is None else _per_row("requests", requests, num_rows)
        if seeds is not None:
            seeds = _per_row("seeds", seeds, num_rows)
        if self._vocab_size is not None and self._vocab_size < logits.shape[1]:
            logits = logits[:, : self._vocab_size]
        markers = {} if requests is None else read_markers(metadata)
        if (part := unreadable_part(metadata, has_requests=requests is not None)) is not None:
            arguments = (logits, metadata, predict_bonus_token, logprobs_mode_override)
            output = self._fallback(part)(*arguments)
            failures = _passed_over(states, seeds, metadata.generators, part)
            self._report(failures, states)
            tokens = output.sampled_token_ids
            num_sampled = tokens.new_tensor([i not in failures for i in range(num_rows)]).int()
            return SamplerOutput(tokens, output.logprobs_tensors, num_sampled)

        batch = read_batch(metadata, states, after_drafts=predict_bonus_token)
        if seeds is None and requests is not None:
            seeds = [None if state is None else state.sampling_params.seed for state in states]
        batch.columns["seed"] = _with_fresh_seeds(seeds, num_rows, metadata.generators)
        mode, top_n = logprobs_mode_override or self.logprobs_mode, metadata.max_num_logprobs
        # The rejection sampler asks with -1 for whole rows by id, and raw logits need no work.
        wants_own_logits = top_n == -1 and mode == "raw_logits"
        named = {} if top_n == -1 else getattr(metadata, "logprob_token_ids", None) or {}
        batch.columns["logprobs_mode"] = [mode] * num_rows
        batch.columns["logprobs"] = [None if wants_own_logits else top_n] * num_rows
        for i, token_ids in named.items():
            if 0 <= i < num_rows:
                batch.own[i].update(logprobs=0, logprob_token_ids=token_ids)
        self._add_controls(batch, [] if requests is None else states, logits.shape[1], markers)
        if logprobs_mode_override or top_n == -1:  # vLLM itself reads these values.
            for fields in batch.own:
                fields.pop("logprobs_mode", None)
        if positions is not None:
            batch.positions = _per_row("positions", positions, num_rows)
        out = _sample(logits, batch, read_bitmask(metadata, logits), on_nan=self._on_nan, **markers)

        if top_n == -1:
            values = (
                logits.to(torch.float32, copy=True) if wants_own_logits else _by_id(out, logits)
            )
            table = outputs.LogprobsTensors(torch.empty(0), values, torch.empty(0))
        else:
            table = to_tensors(out, max(map(len, named.values()), default=0))
        # Reading the metadata has made the host wait for the device already.
        num_sampled = out.num_sampled
        if 0 in num_sampled.tolist():
            failures = {int(row): cause for row, cause in out.tolists().errors.items()}
            if requests is not None:  # Padding may hold anything.
                failures = {i: cause for i, cause in failures.items() if states[i] is not None}
            self._report(failures, states)
        return SamplerOutput(out.sampled_token_ids, table, num_sampled)

    def _report(self, failures: dict[int, str], states: list[Any]) -> None:
        for row, cause in failures.items():
            req_id = getattr(states[row], "req_id", None)
            name = f"Row {row}" if req_id is None else f"Row {row} (request {req_id})"
            if self._on_error == "raise":
                raise RuntimeError(
                    f"{name} failed: {cause}. To end only that request, pass on_error='fail' and "
                    "read num_sampled"
                )
            logger.error("%s failed, and its token id is a placeholder: %s", name, cause)

    def _add_controls(
        self, batch: Batch, states: list[Any], vocab_size: int, markers: dict[str, Any]
    ) -> None:
        """Add what the metadata lacks. A request's `extra_args` are read once, not each step."""
        known = self._controls.copy()
        self._controls.clear()  # Assigning to a torch module's attribute is slow.
        for i, state in enumerate(states):
            if state is None:
                continue
            if markers:
                batch.own[i]["thinking_token_budget"] = state.sampling_params.thinking_token_budget
            if not (given := state.sampling_params).extra_args:
                continue
            entry = known.get(id(given)) or (given, self._read(state, vocab_size, markers))
            _, controls = self._controls[id(given)] = entry
            if isinstance(controls, str):
                batch.refusals[i] = controls
            else:
                batch.own[i] = EXTRAS.merge(batch.own[i], controls)

    def _read(self, state: Any, vocab_size: int, markers: dict[str, Any]) -> dict[str, Any] | str:
        """Return the fields that `extra_args` sets, or why it is refused."""
        room = self._max_model_len and self._max_model_len - len(state.prompt_token_ids or ())
        try:
            controls = plugins_controls(state.sampling_params, self.tokenizer, room)
            # Only a runner checks ids against the vocabulary, and a budget against the markers.
            runner = samedraw.Runner(vocab_size, 1, **markers)
            runner.add_request("check", [], samedraw.SamplingParams(**controls))
        except (TypeError, ValueError) as error:
            return str(error)
        return controls

    def _fallback(self, part: str) -> Any:
        if self.fallback is None:
            try:
                stock = importlib.import_module("vllm.v1.sample.sampler").Sampler
            except ImportError as error:
                raise RuntimeError(
                    f"samedraw cannot run {part}, and this vLLM has no V1 Sampler to hand the "
                    "batch to; give one as Sampler(fallback=...)"
                ) from error
            logger.warning("samedraw leaves batches with %s to vLLM's sampler", part)
            self.fallback = stock(self.logprobs_mode, self.use_fp64_gumbel)
        return self.fallback

    @staticmethod
    def compute_logprobs(logits: torch.Tensor) -> torch.Tensor:
        """Return every logprob. vLLM's callers expect the whole table."""
        return logits.log_softmax(dim=-1, dtype=torch.float32)

    @staticmethod
    def gather_logprobs(logprobs: torch.Tensor, num_logprobs: int, token_ids: torch.Tensor) -> Any:
        """Pick each row's given token and its top n out of a table of logprobs or logits."""
        return score(logprobs, num_logprobs, token_ids, raw_logits=True)


def _passed_over(
    states: list[Any], seeds: Sequence[int | None] | None, generators: dict[int, Any], part: str
) -> dict[int, str]:
    """Why each row fails that has a control or a seed which the fallback never saw."""
    failures = {}
    for i, state in enumerate(states):
        given = None if state is None else state.sampling_params.extra_args
        names = sorted(name for name in given or () if name in EXTRAS.names or name == thinking.KEY)
        if seeds is not None and seeds[i] not in (None, -1) and i not in generators:
            names.append("its seed")
        if names:
            failures[i] = f"{', '.join(names)} cannot be honoured: vLLM samples, because of {part}"
    return failures


def _sample(
    logits: torch.Tensor, batch: Batch, bitmask: torch.Tensor | None, **given: Any
) -> Output:
    """A row with a bad value fails alone."""
    logits = plain_logits(logits)
    device = "cpu" if logits.is_cpu else logits.device  # torch is slow to name a device.
    # Every row has a seed, so the runner needs no entropy.
    options = runner_options(logits.shape[1], device=device, seed=0, stop=False, **given)
    rows = (batch.columns, batch.own, batch.prompts, batch.outputs, batch.positions)
    return Output(_C.sample_columns(options, logits, *rows, bitmask, batch.refusals))


def _per_row(name: str, values: Any, num_rows: int) -> list[Any]:
    if len(values) != num_rows:
        raise ValueError(f"logits has {num_rows} rows, but {name} has {len(values)} entries")
    return list(values.tolist() if isinstance(values, torch.Tensor) else values)


def _with_fresh_seeds(
    seeds: Sequence[int | None] | None, num_rows: int, generators: dict[int, Any]
) -> list[Any]:
    # vLLM seeds torch's default generator alike on all tensor-parallel ranks.
    fresh = torch.randint(_SEED_LIMIT, (num_rows,), device="cpu").tolist()
    for i, generator in generators.items():
        fresh[i] = torch.randint(
            _SEED_LIMIT, (), generator=generator, device=generator.device
        ).item()
    if seeds is None:
        return fresh
    return [new if seed in (None, -1) else seed for seed, new in zip(seeds, fresh, strict=True)]


def _by_id(out: Output, logits: torch.Tensor) -> torch.Tensor:
    """Lay whole-vocabulary results out as [rows, vocab]."""
    flat = out.vocab_tensors
    assert flat is not None
    ids, values = flat.token_ids.view(logits.shape), flat.logprobs.view(logits.shape)
    return torch.full_like(values, -math.inf).scatter_(1, ids.long(), values)
