"""Raw logits to edited logits, in fp32, rescanning the whole history every time."""

import math

import numpy as np

from reference.request import ends_with

FP32_MAX = float(np.finfo(np.float32).max)


def read(row):
    """A copy of the row with -inf for NaN and 0 for -0."""
    x = np.array(row, np.float32)
    x[np.isnan(x)] = -np.inf
    x[x == 0] = 0
    return x


def _last(tokens, n, vocab_size):
    """The last n tokens (-1 for all), with -1 for each id outside the vocabulary."""
    tokens = np.array(tokens if n == -1 else tokens[max(len(tokens) - n, 0) :], np.int64)
    return np.where((tokens >= 0) & (tokens < vocab_size), tokens, -1)


def _counts(tokens, n, vocab_size):
    return np.bincount(_last(tokens, n, vocab_size) + 1, minlength=vocab_size + 1)[1:]


def _penalize(x, request):
    p = request.p
    if p.penalty_last_n is None:
        seen, counts = _counts(request.history, -1, len(x)), _counts(request.output, -1, len(x))
    else:
        seen = counts = _counts(request.history, p.penalty_last_n, len(x))
    r, at = np.float32(p.repetition_penalty), seen > 0
    x[at] = np.where(x[at] > 0, x[at] / r, x[at] * r)
    at = counts > 0
    x[at] -= np.float32(p.frequency_penalty) * counts[at].astype(np.float32)
    x[at] -= np.float32(p.presence_penalty)


def _shared_suffixes(window, limit):
    """For each place but the last: how many tokens ending there also end the window."""
    places = np.arange(len(window) - 1)
    lengths = np.zeros(len(places), np.int64)
    for back in range(min(limit, len(window))):
        places = places[places >= back]
        places = places[(window[places - back] == window[-1 - back]) & (window[-1 - back] >= 0)]
        if not len(places):
            break
        lengths[places] += 1
    return lengths


def _apply_dry(x, request):
    p = request.p
    window = _last(request.history, p.dry_penalty_last_n, len(x))
    is_breaker = np.isin(window, p.dry_breaker_ids or [])
    since_breaker = len(window) - 1 - max(np.flatnonzero(is_breaker), default=-1)
    base, multiplier = float(np.float32(p.dry_base)), float(np.float32(p.dry_multiplier))
    cap = math.floor(88.72 / math.log(base)) if base > 1 else 0
    lengths = _shared_suffixes(window, min(since_breaker, p.dry_allowed_length + cap))
    repeats = (lengths >= p.dry_allowed_length) & ~is_breaker[1:] & (window[1:] >= 0)
    followers, lengths = window[1:][repeats], lengths[repeats]
    for token in np.unique(followers):
        exponent = int(lengths[followers == token].max()) - p.dry_allowed_length
        x[token] -= np.float32(min(multiplier * base**exponent, FP32_MAX))


def _ngram_bans(request, vocab_size):
    p = request.p
    size = p.no_repeat_ngram_size
    window = _last(request.history, p.no_repeat_ngram_window or -1, vocab_size)
    banned = window if size == 1 else window[1:][_shared_suffixes(window, size - 1) == size - 1]
    return np.setdiff1d(banned, [-1, *(p.no_repeat_ngram_exempt_ids or ())])


def _keep_only(x, ids):
    x[~np.isin(np.arange(len(x)), ids)] = -np.inf


def _endings(request, with_eos=True):
    eos = request.options.get("eos_token_ids", ()) if with_eos else ()
    return sorted({*eos, *(request.p.stop_token_ids or ())})


def _boost_endings(x, request):
    start, factor = request.p.exponential_decay_length_penalty
    if (beyond := len(request.output) - start) > 0:
        endings = _endings(request, with_eos=not request.p.ignore_eos)
        ids = [token for token in endings if np.isfinite(x[token])]
        x[ids] += np.abs(x[ids]) * np.float32(factor**beyond - 1)


def _mask(x, request, grammar):
    p = request.p
    after_bos = p.forced_bos_token_id is not None and len(request.prompt) <= 1
    if len(request.output) == after_bos:
        x[p.begin_suppress_tokens or []] = -np.inf
    if grammar is not None:
        x[~grammar] = -np.inf
    if p.allowed_token_ids is not None:
        _keep_only(x, p.allowed_token_ids)
    for word in p.bad_words_token_ids or ():
        if ends_with(request.output, word[:-1]):
            x[word[-1]] = -np.inf
    if p.no_repeat_ngram_size:
        x[_ngram_bans(request, len(x))] = -np.inf
    if (closing := request.closing_token()) is not None:
        _keep_only(x, [closing])
    if len(request.output) < p.min_tokens or len(request.history) < p.min_length:
        masked = x.copy()
        masked[_endings(request)] = -np.inf
        if (masked > -np.inf).any():
            x[:] = masked


def edit(raw, request, grammar=None):
    """The edited row. `grammar` is None, or True for each allowed token."""
    p, x = request.p, raw.copy()
    with np.errstate(all="ignore"):
        for token, bias in (p.logit_bias or {}).items():
            x[token] += np.float32(bias)
        _penalize(x, request)
        if p.dry_multiplier:
            _apply_dry(x, request)
        x = read(x)
        if p.exponential_decay_length_penalty:
            _boost_endings(x, request)
        _mask(x, request, grammar)
        if (forced := request.forced_token()) is not None:
            x[:], x[forced] = -np.inf, 0
        for processor in p.logits_processors or ():
            x = read(processor(request.prompt, request.output, x))
    return x
