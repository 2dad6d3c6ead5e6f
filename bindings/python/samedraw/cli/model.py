"""A Hugging Face model, reduced to what the commands need: text to ids, and ids to logits."""

from __future__ import annotations

import argparse
import functools
import importlib
import inspect
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from samedraw._extension import sampling_device
from samedraw.cli.arguments import DEFAULT_THREADS
from samedraw.text import Codec

_CHUNK_TOKENS = 512  # Bounds the memory that the logits of a long prompt take.
_MAX_CONTEXT = 2**20


@dataclass(frozen=True)
class ModelSpec:
    """What to load and how. Ranks with equal specs on equal hardware compute equal logits."""

    name: str
    device: str = "cpu"
    dtype: str | None = None
    threads: int = DEFAULT_THREADS

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> ModelSpec:
        try:
            device = torch.device(args.device)
        except RuntimeError:
            raise ValueError(f"--device must be cpu, cuda or cuda:N, got {args.device!r}") from None
        available = getattr(getattr(torch, device.type, None), "device_count", lambda: 0)()
        if (device.index or 0) >= available:
            raise ValueError(
                f"--device {device}: torch finds {available} {device.type} devices here"
            )
        return cls(args.model, args.device, args.dtype, args.threads)


def _transformers() -> Any:
    try:
        transformers = importlib.import_module("transformers")
    except ImportError:
        raise ImportError("this command needs transformers: pip install transformers") from None
    transformers.logging.set_verbosity_error()
    is_first = multiprocessing.parent_process() is None and os.environ.get("RANK", "0") == "0"
    if not (is_first and sys.stderr.isatty()):
        transformers.logging.disable_progress_bar()
    return transformers


def _load(loader: Any, name: str, **options: Any) -> Any:
    folder = Path(name).expanduser()
    if folder.exists() or name.startswith((".", "/", "~")):
        if not (folder / "config.json").is_file():
            raise ValueError(f"{name} is not a model's folder: it has no config.json")
        name = str(folder)
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # Each file format has its own kinds of error.
        cause = str(error).strip().partition("\n")[0]
        unfetched = isinstance(error, OSError) and not folder.exists()
        what = "no such folder, and cannot fetch the model" if unfetched else "cannot load it"
        raise ValueError(f"{name}: {what}: {cause}") from None


class Vocabulary(Codec):
    """A model's tokenizer and limits. It loads quickly, so input is checked before the weights."""

    def __init__(self, name: str) -> None:
        transformers = _transformers()
        config = _load(transformers.AutoConfig, name)
        text_config = config.get_text_config()
        self.name, width = name, text_config.vocab_size
        context = getattr(text_config, "max_position_embeddings", None) or _MAX_CONTEXT
        self.context: int = min(context, _MAX_CONTEXT)
        super().__init__(_load(transformers.AutoTokenizer, name))
        if not self.filler_ids:
            raise ValueError(f"the model {name!r} has no tokenizer files")
        try:
            generation = _load(transformers.GenerationConfig, name)
        except ValueError:  # The file is optional, but a damaged one may hide EOS tokens.
            if Path(name, "generation_config.json").expanduser().exists():
                raise
            generation = text_config
        eos = getattr(generation, "eos_token_id", None)
        eos_ids = {*(eos if isinstance(eos, list) else [eos]), self.tokenizer.eos_token_id}
        self.eos_token_ids: list[int] = sorted(i for i in eos_ids - {None} if 0 <= i < width)
        # A head is often padded past the tokenizer's ids, with columns that are no tokens.
        self.size: int = min(width, max([self.num_ids - 1, *self.eos_token_ids]) + 1)
        # The flags' texts are encoded again for each line that has fields of its own.
        self.encode_inside = functools.cache(self.encode_inside)  # type: ignore[method-assign]
        self.ids_containing = functools.cache(self.ids_containing)  # type: ignore[method-assign]

    def encode_prompt(self, text: str, special_tokens: bool = True) -> list[int]:
        """A prompt's ids. An empty prompt is the BOS token, since a model needs some token."""
        start = [self.tokenizer.bos_token_id] if special_tokens else []
        return self.encode(text, special_tokens=special_tokens) or [
            i for i in start if i is not None
        ]


class Model:
    """The weights of a language model, or of a classifier such as a reward model."""

    def __init__(
        self, spec: ModelSpec, vocab_size: int | None = None, *, allow_classifier: bool = False
    ) -> None:
        transformers = _transformers()
        self.vocab_size = vocab_size  # The logits' later columns are left out.
        torch.set_num_threads(spec.threads)
        config = _load(transformers.AutoConfig, spec.name)
        is_classifier = any("SequenceClassification" in name for name in config.architectures or ())
        if is_classifier and not allow_classifier:
            raise ValueError(
                f"{spec.name} is a classifier and predicts no tokens; use samedraw score"
            )
        loader = "AutoModelForSequenceClassification" if is_classifier else "AutoModelForCausalLM"
        on_cpu = torch.device(spec.device).type == "cpu"
        module, report = _load(
            getattr(transformers, loader),
            spec.name,
            dtype=spec.dtype or ("float32" if on_cpu else "auto"),
            output_loading_info=True,
        )
        if report["missing_keys"]:  # transformers would fill them with random numbers.
            raise ValueError(f"{spec.name} has no weights for {min(report['missing_keys'])}")
        self.module = module.to(spec.device).eval()
        self.device = sampling_device(self.module.device)
        self.class_names = [config.id2label[i] for i in range(config.num_labels) if is_classifier]

    @torch.no_grad()
    def classify(self, token_ids: Sequence[int]) -> torch.Tensor:
        """A classifier's logits, `[1, classes]`."""
        inputs = torch.tensor([token_ids], device=self.module.device)
        logits: torch.Tensor = self.module(input_ids=inputs).logits
        return logits.to(self.device)


class CachedSequence:
    """One sequence and its KV cache. It is never batched, since that could change its logits."""

    def __init__(self, model: Model, *, can_rewind: bool = False) -> None:
        self._model = model
        self._accepted = inspect.signature(model.module.forward).parameters
        names = ("cache", "cache_params", "past_key_values")
        self._cache_name = next((name for name in names if name in self._accepted), names[-1])
        # A model's own cache may keep a sliding window only, which cannot be rewound.
        self._cache = _transformers().DynamicCache() if can_rewind else None

    @torch.no_grad()
    def feed(self, token_ids: Sequence[int], *, last_only: bool = False) -> torch.Tensor:
        """The logits that follow each of `token_ids`, a row each."""
        options = {self._cache_name: self._cache, "use_cache": True}
        if last_only and "logits_to_keep" in self._accepted:
            options["logits_to_keep"] = 1
        inputs = torch.tensor([token_ids], device=self._model.module.device)
        outputs = self._model.module(input_ids=inputs, **options)
        self._cache = outputs.get(self._cache_name)
        if self._cache is None:
            raise ValueError("the model keeps no cache, so it is not a causal language model")
        logits: torch.Tensor = outputs.logits[0, -1:] if last_only else outputs.logits[0]
        return logits[:, : self._model.vocab_size].to(self._model.device)

    def feed_chunks(
        self, token_ids: Sequence[int], *, last_only: bool = False
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Feed any number of tokens, and yield each chunk's start and logits."""
        for start in range(0, len(token_ids), _CHUNK_TOKENS):
            yield start, self.feed(token_ids[start : start + _CHUNK_TOKENS], last_only=last_only)

    def skip(self, token_ids: Sequence[int]) -> None:
        """Feed tokens whose logits nobody needs."""
        for _ in self.feed_chunks(token_ids, last_only=True):
            pass

    def next_logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """The one row that follows all of `token_ids`, computed as `generate` computes it."""
        self.skip(token_ids[:-1])
        return self.feed(token_ids[-1:])

    def rewind(self, num_tokens: int) -> None:
        if num_tokens > 0 and self._cache is not None:
            self._cache.crop(-num_tokens)
