"""Judges samedraw's results against the model, with no more slack than the accuracy promise."""

from dataclasses import dataclass

import numpy as np

from reference.edits import FP32_MAX, read
from reference.filters import Band
from reference.row import Row, Stage


@dataclass
class Tally:
    """Rows compared, and how many of them agreed only thanks to a tolerance on a cut or a draw."""

    rows: int = 0
    excused: int = 0

    def assert_excuses_are_rare(self, share=0.02):
        assert self.rows > 0
        assert self.excused <= share * self.rows, self


def assert_close(got, want, what="values"):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-5, equal_nan=False, err_msg=what)


def _assert_pairs(pairs, ids, stage, what):
    np.testing.assert_array_equal([token for token, _ in pairs], ids, err_msg=f"{what} ids")
    assert_close([value for _, value in pairs], stage.values[ids], what)


def assert_logprobs(got, token, stage, top_n, named_ids):
    np.testing.assert_equal((got.token_id, got.rank), (token, stage.rank(token)), "id and rank")
    assert_close(got.logprob, stage.values[token], "logprob")
    _assert_pairs(got.top, stage.top(top_n), stage, "top")
    _assert_pairs(got.named, list(named_ids or ()), stage, "named")


def _room(row, limit):
    """The most tokens that a request's parameters let any of its kept sets have."""
    p = row.request.p
    by_top_k = p.top_k > 0 and p.temperature > 0 and not p.keep_ties and not p.thinking_params
    return min(len(row.raw), p.top_k if by_top_k else np.inf, limit or np.inf)


def _assert_kept(got, best_first, room, message):
    """A set of more than 4,096 tokens may come in order of id, if its room is above 16,384."""
    by_id = len(got) > 4096 and room > 16_384 and (np.diff(got) > 0).all()
    np.testing.assert_array_equal(got, np.sort(best_first) if by_id else best_first, message)


def _assert_agrees(row, band, contenders, token, logprobs):
    p = row.request.p
    assert token in contenders, f"token {token}, expected {contenders}"
    assert (logprobs is not None) == row.request.wants_logprobs
    if logprobs is None:
        return
    stage = row.stage(band)
    assert_logprobs(logprobs, token, stage, p.logprobs, p.logprob_token_ids)
    if p.return_entropy:
        assert_close(logprobs.entropy, stage.entropy(), "entropy")
    else:
        assert logprobs.entropy is None
    if p.return_sampling_mask:
        kept = row.kept(band)
        limit = p.max_kept_tokens
        _assert_kept(logprobs.kept_token_ids, kept[:limit], _room(row, limit), "kept")
        assert logprobs.kept_overflow == (len(kept) > (limit or len(kept)))
    else:
        assert logprobs.kept_token_ids is None


def probe_params(row):
    """The row's parameters, changed to report the kept set and x / T over all of it."""
    return row.request.params | {
        "logprobs_mode": "processed_logits",
        "logprobs": -1,
        "return_sampling_mask": True,
        "max_kept_tokens": None,
    }


def _reported_band(row, report):
    start = int(np.flatnonzero(np.isin(row.order, report.kept_token_ids))[0])
    band = Band(start, start + len(report.kept_token_ids), row.band.temperature)
    _assert_kept(report.kept_token_ids, row.kept(band), _room(row, None), "not a band of the order")
    if row.request.p.dynatemp_range:
        for token, scaled in report.top:
            if 1e-30 < abs(scaled) < FP32_MAX:
                return band._replace(temperature=float(row.edited[token]) / scaled)
    return band


def check_row(row, token, logprobs, probe, tally):
    """Requires float64's result, or else the exact result of a cut that is within the tolerance.

    In a large row some cut is nearly always that close, so closeness alone excuses nothing.
    `probe(params)` gives samedraw's TokenLogprobs for this row, to learn where it did cut.
    """
    tally.rows += 1
    try:
        _assert_agrees(row, row.band, row.contenders(row.band)[:1], token, logprobs)
    except AssertionError:
        band = _reported_band(row, probe(probe_params(row)))
        assert row.tolerates(band), f"kept {band}, expected {row.band}"
        _assert_agrees(row, band, row.contenders(band), token, logprobs)
        tally.excused += 1


def check_prompt(request, logits, entries):
    """Checks a request's prompt logprobs. Row i of `logits` scores prompt token i + 1."""
    p = request.p
    assert len(entries) == len(request.prompt)
    for i, (token, entry) in enumerate(zip(request.prompt, entries, strict=True)):
        if i < max(p.prompt_logprob_start, 1) or not 0 <= token < len(logits[i - 1]):
            assert entry is None
            continue
        if np.isnan(logits[i - 1]).any() and request.options.get("on_nan") != "mask":
            assert (entry.token_id, entry.rank, entry.top) == (token, 0, [])
            assert [named for named, _ in entry.named] == (p.prompt_logprob_token_ids or [])
            assert np.isnan([entry.logprob, *(value for _, value in entry.named)]).all()
            continue
        stage = Stage(read(logits[i - 1]), as_logits=p.logprobs_mode.endswith("logits"))
        assert_logprobs(entry, token, stage, p.prompt_logprobs, p.prompt_logprob_token_ids)


def _check_transcript(engine, req_id, tally):
    scenario, got = engine.scenario, engine.transcripts[req_id]
    request = scenario.seeded_request(req_id)
    if got.tokens and scenario.scores_prompt(req_id):
        check_prompt(request, scenario.prompt_rows(req_id), got.prompt_logprobs)
    else:
        assert got.prompt_logprobs is None
    num_nans, reason = 0, request.finish_reason()
    for step in range(scenario.num_steps):
        if reason:
            break
        row = Row(scenario.row(req_id, step), request, scenario.grammar(req_id, step))
        num_nans += row.num_nans
        if not len(row.order):
            reason = "error"
            break
        assert step < len(got.tokens), f"ended at step {step}: {got.finish_reason}, {got.error}"
        token, logprobs = got.tokens[step], got.logprobs[step] if got.logprobs else None
        check_row(row, token, logprobs, engine.probe(req_id, step), tally)
        request = request.after([token])
        reason = request.finish_reason()
    assert request.output == scenario.requests[req_id].output + got.tokens
    assert (got.finish_reason, got.num_nans) == (reason, num_nans)
    assert bool(got.error) == (reason == "error")


def check(engine, tally):
    """Checks everything that an Engine which has run to its end was given, token by token."""
    for req_id, request in engine.scenario.requests.items():
        try:
            _check_transcript(engine, req_id, tally)
        except AssertionError as error:
            raise AssertionError(f"{engine.scenario}, {req_id}: {request.params}") from error
