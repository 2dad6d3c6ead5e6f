"""Divides a `generate` call's stopping criteria between the runner and transformers."""

import copy
from typing import Any

import torch

from samedraw.errors import ParameterError
from samedraw.params import SamplingParams
from samedraw.transformers.call import Call


def as_id_list(given: Any) -> list[int]:
    return [] if given is None else torch.as_tensor(given).flatten().tolist()


class Stopping:
    """The runner takes over the length limits and the config's EOS. Other criteria stay as given.

    If the caller passes a criterion of the same class as one of the config's, transformers has
    already dropped the config's.
    """

    def __init__(self, criteria: Any, config: Any, call: Call, prompt_len: int) -> None:
        by_name = {type(criterion).__name__: criterion for criterion in criteria}
        self._length = by_name["MaxLengthCriteria"]
        self._most: int = max(self._length.max_length - prompt_len, 1)
        self._least: int = max(config.min_new_tokens or 0, (config.min_length or 0) - prompt_len)
        # A length that the call itself gives binds every row. A config's length is only a default.
        self._has_cap = self._length.max_length != config.max_length or bool(
            call.keywords.keys() & {"max_new_tokens", "max_length"}
        )
        self._has_floor = bool(call.keywords.keys() & {"min_new_tokens", "min_length"})
        self._eos = by_name.get("EosTokenCriteria")
        eos_ids = as_id_list(getattr(self._eos, "eos_token_id", None))
        # The config's EOS is left to the runner, which honours each row's ignore_eos.
        self._is_configs_eos = eos_ids == as_id_list(config.eos_token_id)
        self._others = type(criteria)(
            c
            for c in criteria
            if c is not self._length and not (c is self._eos and self._is_configs_eos)
        )

    def applied_to(self, params: SamplingParams) -> SamplingParams:
        """The row's parameters, with the call's lengths and EOS."""
        most = params.max_tokens or max(self._most, params.min_tokens)
        if self._has_cap and most > self._most:
            name = "max_tokens" if params.max_tokens else "min_tokens"
            raise ParameterError(
                f"{name}={most} in sampling_params conflicts with generate's limit of "
                f"{self._most} new tokens; raise max_new_tokens, or leave it out"
            )
        if self._has_floor and params.max_tokens and most < self._least:
            raise ParameterError(
                f"max_tokens={most} in sampling_params conflicts with generate's minimum of "
                f"{self._least} new tokens"
            )
        least = params.min_tokens
        if self._has_floor or params.fields_set.isdisjoint({"min_tokens", "min_length"}):
            least = max(least, self._least)
        ignore_eos = params.ignore_eos or not self._is_configs_eos
        return params.replace(min_tokens=min(least, most), max_tokens=most, ignore_eos=ignore_eos)

    def criteria(self, finish_reasons: list[str | None], max_length: int) -> Any:
        """Criteria under which a row ends when the runner or any of the others says so."""

        def is_done(input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
            for row, stopped in enumerate(self._others(input_ids, scores, **options).tolist()):
                if stopped and finish_reasons[row] is None:
                    finish_reasons[row] = "stop"
            if input_ids.shape[1] >= max_length:
                finish_reasons[:] = [reason or "length" for reason in finish_reasons]
            return torch.tensor([bool(done) for done in finish_reasons], device=input_ids.device)

        if self._eos is not None:  # Finished rows are padded only if a criterion has this.
            is_done.eos_token_id = self._eos.eos_token_id  # type: ignore[attr-defined]
        length = copy.copy(self._length)
        length.max_length = max_length
        return type(self._others)([is_done, length])
