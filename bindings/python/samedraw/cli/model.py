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

from samedraw.cli.flags import positive_int
from samedraw.transformers import sampling_device

_CHUNK_TOKENS = 512  # Bounds the memory that the logits of a long prompt take.
_CONTEXT_TOKENS = 4  # Enough to decide whether a continuation starts with a space.
_MAX_CONTEXT = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face model's name or folder")
    group = parser.add_argument_group("running the model")
    group.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    group.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of the weights (default: float32 on the CPU, else as saved)",
    )
    group.add_argument(
        "--threads",
        type=positive_int,
        metavar="N",
        default=ModelSpec.threads,
        help="CPU threads of each rank; a model's logits can depend on it (default: %(default)s)",
    )


@dataclass(frozen=True)
class ModelSpec:
    """What to load and how. Ranks with equal specs on equal hardware compute equal logits."""

    name: str
    device: str = "cpu"
    dtype: str | None = None
    # Not a share of the cores per rank: then the number of ranks would change the logits.
    threads: int = max(1, min(8, (os.cpu_count() or 1) // 4))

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


class Vocabulary:
    """A model's tokenizer and limits. It loads quickly, so input is checked before the weights."""

    def __init__(self, name: str) -> None:
        transformers = _transformers()
        config = _load(transformers.AutoConfig, name)
        text_config = config.get_text_config()
        self.name = name
        self.size: int = text_config.vocab_size
        context = getattr(text_config, "max_position_embeddings", None) or _MAX_CONTEXT
        self.context: int = min(context, _MAX_CONTEXT)
        self._tokenizer = _load(transformers.AutoTokenizer, name)
        if not self.encode("a"):
            raise ValueError(f"the model {name!r} has no tokenizer files")
        try:
            generation = _load(transformers.GenerationConfig, name)
        except ValueError:  # The file is optional.
            generation = text_config
        eos = getattr(generation, "eos_token_id", None)
        eos_ids = {*(eos if isinstance(eos, list) else [eos]), self._tokenizer.eos_token_id}
        self.eos_token_ids: list[int] = sorted(i for i in eos_ids - {None} if 0 <= i < self.size)

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text is not valid Unicode at character {error.start + 1}"
            ) from None
        return list(self._tokenizer.encode(text, add_special_tokens=special_tokens))

    def encode_prompt(self, text: str) -> list[int]:
        """A model cannot run on no tokens, so an empty prompt is the start of a document."""
        start = self._tokenizer.bos_token_id
        return self.encode(text, special_tokens=True) or ([] if start is None else [start])

    def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise ValueError(f"{self.name} has no chat template; give it a plain prompt")
        wants_reply = messages[-1]["role"] != "assistant"
        return self.encode(
            self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=wants_reply, tokenize=False
            )
        )

    def encode_after(self, before: Sequence[int], text: str) -> list[int]:
        """The ids of `text` as it continues `before`, with no space added by the tokenizer."""
        lead = self._decode(before[-_CONTEXT_TOKENS:], special_tokens=True)
        lead_ids, joined = self.encode(lead), self.encode(lead + text)
        return joined[len(lead_ids) :] if joined[: len(lead_ids)] == lead_ids else self.encode(text)

    def decode_after(self, before: Sequence[int], token_ids: Sequence[int]) -> str:
        """The text that `token_ids` add to `before`, without special tokens."""
        lead_ids = before[-_CONTEXT_TOKENS:]
        lead, joined = self._decode(lead_ids), self._decode([*lead_ids, *token_ids])
        return joined[len(lead) :] if joined.startswith(lead) else self._decode(token_ids)

    def piece(self, token_id: int) -> str:
        """One token's text, with the leading space that SentencePiece drops from a first word."""
        text = self._decode([token_id], special_tokens=True)
        spelling = self._tokenizer.convert_ids_to_tokens(token_id) or ""
        return " " + text if spelling.startswith("\u2581") and not text.startswith(" ") else text

    @functools.cached_property
    def pieces(self) -> list[str]:
        return [self.piece(token_id) for token_id in range(self.size)]

    def _decode(self, token_ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return str(
            self._tokenizer.decode(
                list(token_ids),
                skip_special_tokens=not special_tokens,
                clean_up_tokenization_spaces=False,
            )
        )


class Model:
    """The weights of a language model, or of a classifier such as a reward model."""

    def __init__(self, spec: ModelSpec, *, allow_classifier: bool = False) -> None:
        transformers = _transformers()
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


class Stream:
    """One sequence's pass through a model, alone, so that no batch can change its logits."""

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
        return logits.to(self._model.device)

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
