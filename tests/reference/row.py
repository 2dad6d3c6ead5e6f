"""One row, from logits to a token and its logprobs."""

from functools import cached_property

import numpy as np

from reference import filters
from reference.edits import FP32_MAX, edit, read
from reference.filters import CUT_TOLERANCE, Band
from reference.noise import gumbel
from reference.watermark import chosen_key, marked_context, variates

SCORE_TOLERANCE = 1e-4


def _descending(x):
    """Every id, by logit and then by id."""
    return np.argsort(-x, kind="stable")


def _competing(x):
    """x in float64. If some are +inf, those become 0 and the others -inf."""
    return np.where(x == np.inf, 0.0, -np.inf) if x.max() == np.inf else x.astype(np.float64)


class Stage:
    """The logits that a logprobs mode names, and all that is reported from them."""

    def __init__(self, logits, temperature=1.0, as_logits=False):
        self.logits = logits
        x = _competing(logits)
        self._z = (x - x.max()) / temperature if x.max() > -np.inf else None
        if as_logits or self._z is None:
            exact = logits.astype(np.float64) / temperature
        else:
            exact = filters.log_softmax(self._z)
        self.values = np.where(exact == -np.inf, exact, np.clip(exact, -FP32_MAX, FP32_MAX))

    def rank(self, token):
        return int((self.logits >= self.logits[token]).sum())

    def top(self, n):
        """The first n ids (-1 for all) whose values are above -inf."""
        if not n:
            return np.zeros(0, np.int64)
        ids = _descending(self.logits)[: None if n == -1 else n]
        return ids[self.values[ids] > -np.inf]

    def entropy(self):
        return 0.0 if self._z is None else filters.entropy(self._z)


class Row:
    """`request` must have a seed unless it is greedy. `order` is empty if the row fails."""

    def __init__(self, logits, request, grammar=None):
        self.request = request
        self.num_nans = int(np.isnan(np.asarray(logits, np.float32)).sum())
        self.raw = read(logits)
        self.edited = edit(self.raw, request, grammar)
        x = _competing(self.edited)
        self.order = _descending(self.edited)[: int((x > -np.inf).sum())]
        if self.num_nans and request.options.get("on_nan") != "mask":
            self.order = self.order[:0]
        self._sorted = x[self.order]
        self._greedy = request.p.temperature < 1e-5

    def _bands(self, nudges):
        if self._greedy:
            return {Band(0, len(self.order), 1.0)}
        return filters.bands(self._sorted, self.request, nudges)

    @cached_property
    def band(self):
        """What float64 keeps."""
        (band,) = self._bands([0.0])
        return band

    def tolerates(self, band):
        """Whether moving thresholds by no more than the tolerance explains another band."""
        found = np.array(list(self._bands([0.0, -CUT_TOLERANCE, CUT_TOLERANCE])))
        low, high = found.min(axis=0), found.max(axis=0)
        rounding = np.array([0, 0, 3e-7 * band.temperature])
        return bool(((low - rounding <= band) & (band <= high + rounding)).all())

    def kept(self, band):
        return self.order[band.start : band.end]

    def contenders(self, band):
        """The token, and then any whose score is within the tolerance of its own."""
        p, step = self.request.p, len(self.request.output)
        if step < len(p.trace_decode_token_ids or ()):
            return [p.trace_decode_token_ids[step]]
        if self._greedy:
            return [int(self.order[0])]
        ids, x = self.kept(band), self._sorted[band.start : band.end]
        scores = (x - x[0]) / band.temperature + self._noise(ids, (x - x[0]) / band.temperature)
        close = np.flatnonzero(scores >= scores.max() - SCORE_TOLERANCE)
        return [int(ids[i]) for i in sorted(close, key=lambda i: (-scores[i], ids[i]))]

    def _noise(self, ids, z):
        request = self.request
        if (watermark := request.options.get("watermark")) and request.p.watermark:
            settings = watermark.__getstate__()
            prompt = [token if 0 <= token < len(self.raw) else -1 for token in request.prompt]
            is_open = 1 / np.exp(z).sum() <= settings.get("max_probability", 1)
            if is_open and (context := marked_context(settings, prompt, request.output)):
                context = request.history[-len(context) :]  # with its placeholders as given
                key = chosen_key(settings, context, request.p.seed, request.position)
                return -np.log(-np.log(variates(settings | {"key": key}, context, ids)))
        return gumbel(request.p.seed, request.position, ids)

    def stage(self, band):
        source, unit = self.request.p.logprobs_mode.split("_")
        if source == "raw":
            return Stage(self.raw, as_logits=unit == "logits")
        if source == "tempered":
            return Stage(self.edited, band.temperature)
        kept = np.full_like(self.edited, -np.inf)
        kept[self.kept(band)] = self.edited[self.kept(band)]
        return Stage(kept, band.temperature, as_logits=unit == "logits")
