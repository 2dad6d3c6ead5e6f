"""`score` in float64 torch, for autograd to differentiate, and problems to compare it on."""

import itertools

import torch

from samedraw import Scores

SHAPE = 2, 5


def problem(vocab_size, dtype, names=()):
    """Logits from flat to peaked, their tokens, and those of `score`'s options that are named.

    "own ids" gives each token named ids of its own, and "some sets" leaves some with no kept set.
    """
    random = torch.Generator().manual_seed(vocab_size)
    spread = torch.logspace(-1, 1, SHAPE[1])[:, None]
    logits = (torch.randn(*SHAPE, vocab_size, generator=random) * spread + 5).to(dtype)
    logits[0, 1, 2] = -torch.inf
    tokens = torch.randint(vocab_size, SHAPE, generator=random)
    tokens[1] = logits[1].argmax(-1)
    kept = torch.randint(vocab_size, (*SHAPE, 6), generator=random)
    kept[..., 1], kept[0, :, 3:] = tokens, -1
    tokens[0, 2] = -100
    some_kept = kept.clone()
    some_kept[:, 1] = some_kept[1, 3] = -1
    # With repeats, padding, the token itself, and ids both inside and outside its kept set.
    own = torch.cat([kept[..., :4], kept[..., :1], kept[..., 2:3].roll(1, 1)], -1)
    own[0, 2] = -100
    options = {
        "temperature": 0.5 + torch.rand(SHAPE, generator=random),
        "kept_token_ids": kept,
        "top_n": 3,
        "named_token_ids": [2, vocab_size - 1, int(tokens[1, 0]), 2],
        "raw_logits": True,
        "entropy_over": "vocabulary",
    }
    variants = {"own ids": ("named_token_ids", own), "some sets": ("kept_token_ids", some_kept)}
    return logits, tokens, dict(variants.get(name) or (name, options[name]) for name in names)


def layer(dtype=torch.float32, columns=203):
    """Hidden states, weight and bias in eighths, whose products sum exactly in any order."""
    random = torch.Generator().manual_seed(0)
    shapes = (*SHAPE, 16), (columns, 16), (columns,)
    parts = (torch.randint(-8, 9, shape, generator=random) / 8 for shape in shapes)
    return [part.to(dtype).requires_grad_() for part in parts]


def logits_of(hidden, weight, bias=None, softcap=None):
    logits = torch.nn.functional.linear(hidden.flatten(0, 1), weight, bias).unflatten(0, SHAPE)
    return logits if softcap is None else (logits / softcap).tanh() * softcap


def float64_scores(logits, tokens, top_token_ids, **options):
    """The top tokens are given, since ties among them have no gradient that tells them apart."""
    temperature = options.get("temperature", torch.ones(tokens.shape)).double()[..., None]

    def softmax(masked):
        tempered = (logits.masked_fill(masked, 0) / temperature).masked_fill(masked, -torch.inf)
        logprobs = tempered.log_softmax(-1)
        entropy = -(logprobs.exp() * logprobs.masked_fill(masked, 0)).sum(-1)
        return tempered if options.get("raw_logits") else logprobs, entropy

    masked = logits == -torch.inf
    if "kept_token_ids" in options:
        kept = (options["kept_token_ids"][..., None] == torch.arange(logits.shape[-1])).any(-2)
        masked = masked | (~kept & kept.any(-1, keepdim=True))
    values, entropy = softmax(masked)
    if options.get("entropy_over") == "vocabulary":
        _, entropy = softmax(logits == -torch.inf)
    ignored = tokens == -100
    values = values.masked_fill(ignored[..., None], -torch.inf)

    def values_of(ids):
        found = values.gather(-1, ids.clamp(min=0))
        return found.masked_fill((ids == -1) | ignored[..., None], 0)

    named = options.get("named_token_ids")
    return Scores(
        values_of(tokens[..., None])[..., 0],
        None,
        entropy.masked_fill(ignored, 0),
        top_token_ids,
        None if top_token_ids is None else values.gather(-1, top_token_ids.long()),
        None if named is None else values_of(torch.as_tensor(named).expand(*tokens.shape, -1)),
    )


def loss_of(scores):
    """Weighs every finite result differently."""
    parts = scores.logprobs, scores.entropy, scores.top_logprobs, scores.named_logprobs
    loss = 0
    for phase, part in enumerate(parts):
        if part is not None:
            weights = (torch.arange(part.numel()) + phase).cos().view(part.shape).to(part.device)
            loss = loss + (weights * part.masked_fill(part == -torch.inf, 0)).sum()
    return loss


def assert_near(gradient, exact):
    """Within one rounding to the gradient's type, and fp32's error in the terms that it sums."""
    limits = torch.finfo(gradient.dtype)
    tiny = limits.smallest_normal * limits.eps
    torch.testing.assert_close(
        gradient.double(), exact, rtol=limits.eps / 2 + 2e-5, atol=2e-6 + tiny
    )
    assert exact.abs().max() > 0.1


def results_and_gradient(scorer, logits, tokens, columns=slice(None), **options):
    """The bits of every result, and of some columns of the gradient of `loss_of` them."""
    logits = logits.detach().requires_grad_()
    scores = scorer(logits, tokens, differentiable=True, **options)
    (gradient,) = torch.autograd.grad(loss_of(scores), logits)
    parts = *scores, gradient[..., columns].float()
    return [None if part is None else part.detach().view(torch.int32).tolist() for part in parts]


def awkward_problem(vocab_size, dtype, names):
    """`problem`, with ties, NaN, +inf, and rows that are masked in whole or in part."""
    logits, tokens, options = problem(vocab_size, dtype, [n for n in names if n != "on_nan"])
    if "on_nan" in names:
        options["on_nan"] = "mask"
    logits[0, 0] = logits[0, 0].round()
    logits[0, 1, : vocab_size - 2] = -torch.inf
    logits[0, 3, ::2] = logits[1, 4, -1] = torch.nan
    logits[0, 4] = -torch.inf
    logits[1, 0, -1] = logits[1, 1, tokens[1, 1]] = logits[1, 1, 0] = torch.inf
    return logits, tokens, options


def split_problems(rank, size, vocab_sizes=(7, 1003)):
    """By name: a rank's columns, the whole rows with their padding, their tokens and options."""
    every = "temperature", "top_n", "named_token_ids"
    variants = [
        (),
        (*every, "on_nan"),
        (*every, "kept_token_ids", "on_nan"),
        (*every, "raw_logits"),
    ]
    variants += [
        ("own ids", "some sets"),
        ("temperature", "own ids", "some sets", "entropy_over", "on_nan"),
    ]
    problems = {}
    for vocab_size, names, even in itertools.product(vocab_sizes, variants, [True, False]):
        dtype = torch.bfloat16 if even else torch.float32
        logits, tokens, options = awkward_problem(vocab_size, dtype, names)
        if names and not even:
            options["top_n"] = vocab_size + 1
        width = vocab_size // size + 3
        # The uneven split leaves its first rank no columns.
        shares = [
            i / size if even or size == 1 else max(i - 1, 0) / (size - 1) for i in range(size + 1)
        ]
        ends = [round(share * size * width) for share in shares]
        padded = torch.nn.functional.pad(logits, (0, ends[-1] - vocab_size), value=99)
        options["vocab_size"] = vocab_size
        problems[vocab_size, names, even] = slice(*ends[rank : rank + 2]), padded, tokens, options
    return problems
