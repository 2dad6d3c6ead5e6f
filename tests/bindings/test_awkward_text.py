"""Lone surrogates, NULs and values that cannot be printed get the usual errors."""

import pytest
import torch

from dp.processes import on_ranks
from samedraw import Runner, SamplingParams, dp, sample
from samedraw.errors import ParameterError, ParameterTypeError
from samedraw.fields import FIELDS
from samedraw.request_body.names import OTHER_NAMES

ROW = torch.zeros(1, 8)
ODD_TEXTS = {"a\ud800z": r"a\\ud800z", "a\0z": r"a\\x00z"}


def nested(depth, wrap=lambda inner: [inner]):
    value = {}
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("text", ODD_TEXTS, ids=ascii)
def test_a_name_is_quoted_whole(text):
    for fields in ({"logprobs_mode": text}, {"filter_order": text}, {"filter_order": [text]}):
        with pytest.raises(ParameterError, match=f"must be .*, got '{ODD_TEXTS[text]}'$"):
            SamplingParams(**fields)
    with pytest.raises(ValueError, match=ODD_TEXTS[text]):
        Runner(8, device=text)
    with pytest.raises(ValueError, match=ODD_TEXTS[text]):
        Runner(8).step([text], ROW)


@pytest.mark.parametrize("text", [*ODD_TEXTS, "z" * 10**4], ids=lambda text: ascii(text[:3]))
def test_a_refusal_is_short_and_can_be_sent_to_the_client(text):
    bodies = [{name: text} for name in (text, "logprobs_mode", "filter_order", "samplers", "echo")]
    for body in [*bodies, {"extra_body": {text: 1}, text: 2}]:
        with pytest.raises((ParameterError, ParameterTypeError)) as raised:
            SamplingParams.from_dict(body)
        message = str(raised.value).encode()
        assert len(message) < 400
        assert b"\0" not in message


@pytest.mark.parametrize("value", ["\ud800", b"a", None, 1, ["a"]], ids=ascii)
def test_what_cannot_be_an_id_is_not_in_a_runner(value):
    runner = Runner(8)
    runner.add_request("a", [], SamplingParams())
    assert value not in runner


def test_an_id_with_a_nul_is_an_id_like_any_other():
    runner = Runner(8)
    for req_id in ("a\0y", "a\0z"):
        runner.add_request(req_id, [], SamplingParams())
    assert "a" not in runner
    assert runner.step(["a\0z"], ROW).tolists().req_ids == ["a\0z"]
    with pytest.raises(ValueError, match=r"'a\\x00z' is repeated in req_ids"):
        runner.step(["a\0z"] * 2, ROW.repeat(2, 1))


@pytest.mark.parametrize("text", ODD_TEXTS, ids=ascii)
def test_a_processors_message_is_whole(text):
    def fail(*_):
        raise OSError(text)

    lists = sample(ROW, SamplingParams(logits_processors=[fail])).tolists()
    assert lists.errors["0"].endswith(f"OSError: {ascii(text)[1:-1]}")


def hear_of_nuls(rank):
    def raising(error):
        with group.together():
            if rank == 1:
                raise error
        dp.gather(Runner(8).step([], ROW[:0]), group)

    group = dp.Group()
    runner = dp.ShardedRunner(8, layout="replicated", group=group)
    calls = [
        lambda: runner.remove_request("a\0z"),
        lambda: runner.step(["a\0z" if rank else None], ROW),
        lambda: runner.add_request(f"a\0z{rank}", [], SamplingParams()),
        lambda: dp.gather_requests(Runner(8), [], removed=["a\0z"] * rank),
        lambda: dp.ShardedRunner(8, layout="a\0z" if rank else "rows"),
        lambda: raising(ValueError("a\0z")),
        lambda: raising(OSError("a\0z")),
    ]
    messages = []
    for call in calls:
        with pytest.raises((ValueError, RuntimeError, OSError)) as raised:
            call()
        messages.append(str(raised.value))
    with pytest.raises(ValueError, match=r"layout must be one of .*\\ud800"):
        dp.ShardedRunner(8, layout="\ud800")
    return messages


def test_a_nul_does_not_cut_a_message_from_another_rank():
    assert [text for text in on_ranks(2, hear_of_nuls)[0] if r"a\x00z" not in text] == []


UNPRINTABLE = {"deep": nested(10**4), "huge": [[-(10**5000)]], "circular": []}
UNPRINTABLE["circular"].append(UNPRINTABLE["circular"])


@pytest.mark.parametrize("kind", UNPRINTABLE)
def test_a_value_that_cannot_be_printed_is_refused_by_name(kind):
    for name in FIELDS:
        for read in (SamplingParams.from_dict, lambda fields: SamplingParams(**fields)):
            with pytest.raises((ParameterError, ParameterTypeError), match=name):
                read({name: UNPRINTABLE[kind]})


@pytest.mark.parametrize("name", [*OTHER_NAMES, "n", "stop"])
def test_a_deep_value_of_another_engines_field_gets_the_usual_error(name):
    with pytest.raises((ValueError, ParameterTypeError)):
        SamplingParams.from_dict({name: nested(10**4), "dry_multiplier": 1})


def test_deep_wrappers_are_refused_and_deep_values_that_nothing_reads_are_not():
    with pytest.raises(ParameterError, match="extra_body is nested more than 16 deep"):
        SamplingParams.from_dict(nested(990, lambda inner: {"extra_body": inner}))
    with pytest.raises(ParameterError, match="tools is given twice"):
        SamplingParams.from_dict({"tools": nested(10**5), "extra_body": {"tools": nested(10**5)}})
    assert SamplingParams.from_dict({"tools": nested(10**4)}) == SamplingParams()
