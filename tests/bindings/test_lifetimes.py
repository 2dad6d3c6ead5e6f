"""What can be copied, and what is freed."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch

from dp.processes import on_ranks
from samedraw import _C, Runner, SamplingParams, Watermark, dp
from samedraw.runner import runner_options

ROW = torch.arange(8.0)[None]
PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


def check_copies_are_refused(_rank):
    runner, sharded, group = Runner(8), dp.ShardedRunner(8), dp.Group()
    batch, cpu = runner.prepare([None]), torch.device("cpu")
    given = (torch.zeros(1, dtype=torch.int32), *[None] * 5, [False] * 4)
    scores, _ = _C.score(runner_options(8), [ROW], *given, 0, False, False, None, None, None, 8)
    natives = [runner._native, sharded._native, batch.native, group.native(cpu), group.together()]
    natives += [SamplingParams()._native, runner.run(batch, ROW)._native, scores]
    natives += [Watermark(key=1)._native]
    assert set(map(type, natives)) == {one for one in vars(_C).values() if isinstance(one, type)}
    copiers = [copy.copy, copy.deepcopy, lambda value: value.__reduce__()]
    copiers += [functools.partial(pickle.dumps, protocol=protocol) for protocol in PROTOCOLS]
    for value in [runner, sharded, group, batch, *natives]:
        for copier in copiers:
            with pytest.raises(
                TypeError, match=f"cannot pickle or copy a .*{type(value).__name__}"
            ):
                copier(value)
    return True


def test_what_holds_native_state_cannot_be_pickled_or_copied():
    assert on_ranks(1, check_copies_are_refused) == [True]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_parameters_and_outputs_are_pickled_at_every_protocol(protocol):
    runner, params = Runner(8), SamplingParams(logprobs=2)
    runner.add_request("a", [], params)
    out = runner.step(["a"], ROW)
    assert pickle.loads(pickle.dumps(params, protocol)) == params
    assert pickle.loads(pickle.dumps(out, protocol)).tolists() == out.tolists()


class Request:
    """Its processor is its own method, so it is in a cycle with whatever it keeps."""

    def __init__(self):
        self.params = SamplingParams(logits_processors=[self.force] * 2)
        self.token = 3

    def force(self, _prompt, _output, row):
        row[self.token] = 1e9
        return row


def survives(make):
    """Whether a collection leaves the request that `make` returns."""
    request = weakref.ref(make())
    gc.collect()
    return request() is not None


def in_own_runner(make_runner, add):
    request = Request()
    request.runner = make_runner(8)
    add(request.runner, request.params)
    assert request.runner.step(["a"], ROW).tolists().sampled_token_ids == [[3]]
    return request


def add_directly(runner, params):
    runner.add_request("a", [], params)


def test_a_cycle_through_parameters_or_a_runner_is_collected():
    assert not survives(Request)
    assert not survives(lambda: in_own_runner(Runner, add_directly))


def count_survivors(_rank):
    def add_by_gathering(runner, params):
        dp.gather_requests(runner, [], [dp.NewRequest("a", [], params)])

    return [
        survives(lambda: in_own_runner(dp.ShardedRunner, add_directly)),
        survives(lambda: in_own_runner(Runner, add_by_gathering)),
    ]


def test_a_cycle_through_a_request_that_came_by_a_group_is_collected():
    assert on_ranks(1, count_survivors) == [[False, False]]


def test_a_processor_lives_as_long_as_any_runner_has_its_request():
    runners, request = [Runner(8), Runner(8)], Request()
    for runner in runners:
        add_directly(runner, request.params)
    request = weakref.ref(request)
    for runner in runners:
        gc.collect()
        assert runner.step(["a"], ROW).tolists().sampled_token_ids == [[3]]
        runner.remove_request("a")
    gc.collect()
    assert request() is None
