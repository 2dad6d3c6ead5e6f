"""Under tensor parallelism, let each rank of a V2 model runner sample from its own columns.

vLLM would gather all logits on every rank. A `ShardedRunner` exchanges only a small part of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import torch
from vllm.distributed import get_tp_group

from samedraw import Runner, SamplingParams, dp
from samedraw._adapter import hooks
from samedraw.vllm import drafting, support

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def are_used(model_runner: Any, config: VllmConfig) -> bool:
    """Decide, and log, whether the ranks sample from shards. Raises if told to, where they cannot.

    On GPUs, shards are used only if the operator asks, since their kernels take longer.
    """
    if config.parallel_config.tensor_parallel_size == 1:
        return False
    wanted = support.additions(config).get(support.VOCAB_SHARDS_KEY)
    if wanted is False or (wanted is None and model_runner.device.type != "cpu"):
        support.logger.info("samedraw samples whole rows of logits")
        return False
    if (obstacle := _obstacle(model_runner, config)) is None:
        support.logger.info("samedraw samples from each rank's own columns of the logits")
        return True
    if wanted:
        raise ValueError(f"{support.VOCAB_SHARDS_KEY} cannot be combined with {obstacle}")
    support.logger.info("samedraw samples whole rows of logits, because of %s", obstacle)
    return False


def _obstacle(model_runner: Any, config: VllmConfig) -> str | None:
    """Name the reason, if any, for which the ranks need whole rows."""
    parallel = config.parallel_config
    reasons = {
        "batch-sharded sampling": parallel.enable_batch_sharded_sampling,
        "elastic expert parallelism": parallel.enable_elastic_ep,  # It replaces process groups.
        "LoRA": config.lora_config is not None,  # The head's delta is added to whole rows.
        "custom logits processors": support.has_custom_processors(config),
        "probabilistic drafts": drafting.is_probabilistic(config),
        "sampling masks": config.model_config.return_sampling_mask,  # Too large to exchange.
        "a model runner that always gathers logits": not _has_plain_projection(model_runner),
        "a model that offers no columns of its own": _shard_width(model_runner.model) is None,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _has_plain_projection(model_runner: Any) -> bool:
    """Whether the logits come from `compute_sample_logits` (new in 0.34), as vLLM defines it."""
    state = type(getattr(model_runner, "model_state", None))
    owner = _owner(state, "compute_sample_logits")
    return owner is not None and owner.__module__ == "vllm.v1.worker.gpu.model_states.interface"


def _owner(cls: type, method: str) -> type | None:
    return next((base for base in cls.__mro__ if method in vars(base)), None)


def _shard_width(model: Any) -> int | None:
    """The columns that `compute_logits_local` gives a rank, if they are a slice of the logits."""
    local, whole = (_owner(type(model), f"compute_logits{end}") for end in ("_local", ""))
    # A subclass that changes only `compute_logits` inherits a local form that no longer matches.
    if local is None or whole is None or not issubclass(local, whole):
        return None
    modules = model.named_modules(remove_duplicate=False)
    heads = [module for name, module in modules if name.rpartition(".")[2] == "lm_head"]
    if len(heads) != 1 or getattr(heads[0], "tp_size", None) != get_tp_group().world_size:
        return None
    width: int = heads[0].num_embeddings_per_partition
    return width if heads[0].num_added_embeddings == 0 else None


def runner_class() -> Callable[..., Runner]:
    """`ShardedRunner`, on the tensor-parallel group. vLLM's scheduler keeps ranks in lockstep."""
    ranks = get_tp_group()
    group = dp.Group(ranks.device_group, ranks.cpu_group)
    return functools.partial(dp.ShardedRunner, group=group, layout="vocab", lockstep=True)


def attach(model_runner: Any, runner: Runner) -> None:
    """Make `model_runner` compute and mask only this rank's columns."""
    width = _shard_width(model_runner.model)
    assert width is not None
    first = get_tp_group().rank_in_group * width
    _connect(runner, width)
    model_runner.model_state.compute_sample_logits = model_runner.model.compute_logits_local
    if (masked := getattr(model_runner, "masked_token_ids", None)) is not None:
        model_runner.masked_token_ids = masked[(masked >= first) & (masked < first + width)] - first

    def mask_shard(stock: Any, logits: Any, batch: Any, req_ids: list[str], bitmask: Any) -> None:
        stock(logits, batch, req_ids, shifted(bitmask, first, width))

    hooks.wrap(model_runner.structured_outputs_worker, "apply_grammar_bitmask", mask_shard)


def _connect(runner: Runner, width: int) -> None:
    """NCCL takes its memory at a group's first exchange, which must precede the KV cache."""
    runner.add_request("connect", [0], SamplingParams(seed=0, top_p=0.5))
    runner.step(["connect"], torch.zeros(1, width, dtype=torch.float32, device=runner.device))
    runner.remove_request("connect")


def shifted(bitmask: npt.NDArray[np.int32], first: int, width: int) -> npt.NDArray[np.int32]:
    """Move the bits of `width` tokens from `first` onward to the start of their rows."""
    word, bit = divmod(first, 32)
    own = bitmask.view(np.uint32)[:, word : word + width // 32 + 2]
    result = np.zeros(bitmask.shape, np.uint32)
    result[:, : own.shape[1]] = own >> bit
    if bit and own.shape[1]:
        result[:, : own.shape[1] - 1] |= own[:, 1:] << (32 - bit)
    return result.view(np.int32)
