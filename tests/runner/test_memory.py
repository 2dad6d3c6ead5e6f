"""What a runner allocates, by malloc's count, and whether its own count agrees."""

import ctypes
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from reference.shortcuts import start
from samedraw import Runner, SamplingParams

VOCAB_SIZE = 128_256
BUSY = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "dry_multiplier": 1, "top_k": 9}
SLACK = 32 << 10  # what Python and malloc's caches may take meanwhile


class MallocInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


def allocated():
    """The bytes that this process holds from malloc."""
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo2 is None:
        pytest.skip("counting allocations needs glibc 2.33 or later")
    mallinfo2.restype = MallocInfo
    gc.collect()
    info = mallinfo2()
    return info.uordblks + info.hblkhd


def growth(action):
    before = allocated()
    action()
    return allocated() - before


@pytest.fixture
def new_thread(set_threads):
    """Runs an action on a thread that has no scratch memory yet, and no pool."""
    set_threads(1)  # a thread reads this once, at its first use of torch
    with ThreadPoolExecutor(1) as thread:
        task = Path(f"/proc/self/task/{thread.submit(threading.get_native_id).result()}")
        # The libraries take their own per-thread storage now, so that it is not counted later.
        thread.submit(lambda: (torch.get_num_threads(), torch.ones(2).sum(), start(2))).result()
        yield lambda action: thread.submit(action).result()
    while task.exists():  # It frees that memory after it is joined, which would upset a count.
        time.sleep(0.001)


def request_cost(vocab_size, length, **fields):
    """The bytes for one request: as allocated, and as the runner counts them."""
    runner, prompt, count = Runner(vocab_size), list(range(length)), 64
    params = SamplingParams(**fields)
    runner.add_request("first", prompt, params)  # takes the tables that all requests share
    before = runner.memory_bytes()
    real = growth(lambda: [runner.add_request(str(i), prompt, params) for i in range(count)])
    return real / count, (runner.memory_bytes() - before) / count


def test_a_request_takes_memory_for_its_history_and_at_most_a_bit_a_token_of_the_vocabulary():
    def cost(vocab_size, length, **fields):
        return request_cost(vocab_size, length, **BUSY | fields)[0]

    unrepeated = {"repetition_penalty": 1}
    assert cost(VOCAB_SIZE, 100, **unrepeated) <= cost(1000, 100, **unrepeated) + SLACK / 64
    assert cost(VOCAB_SIZE, 100) <= cost(1000, 100) + VOCAB_SIZE / 8 + SLACK / 64
    assert 4 * 10_000 <= cost(VOCAB_SIZE, 10_000) <= 100 * 10_000


@pytest.mark.parametrize(
    "fields",
    [{}, BUSY, {"allowed_token_ids": [1]}, {"prompt_logprobs": 5}],
    ids=["plain", "busy", "allowed ids", "prompt logprobs"],
)
def test_memory_bytes_counts_all_but_a_requests_fixed_record(fields):
    real, counted = request_cost(VOCAB_SIZE, 1000, **fields)
    assert counted - SLACK / 64 <= real <= counted + 2048


def test_memory_is_flat_while_requests_come_and_go():
    runner = Runner(500, max_num_reqs=4)

    def churn(first, last):
        for i in range(first, last):
            runner.add_request(str(i), [i % 500] * (i % 50), SamplingParams(**BUSY))
            runner.step([str(i)], torch.zeros(1, 500)).tolists()
            if i >= 3:
                runner.remove_request(str(i - 3))

    churn(0, 100)
    counted = runner.memory_bytes()
    assert growth(lambda: churn(100, 5100)) <= SLACK
    assert runner.memory_bytes() == counted


def test_scratch_memory_does_not_grow_with_the_batch(new_thread):
    runner, rows = Runner(VOCAB_SIZE), torch.linspace(0, 1, VOCAB_SIZE).expand(32, -1)
    req_ids = [str(i) for i in range(32)]
    for req_id in req_ids:
        runner.add_request(req_id, [0], SamplingParams(top_p=0.5))
    for_one_row = growth(lambda: new_thread(lambda: runner.step(req_ids[:1], rows[:1])))
    assert growth(lambda: new_thread(lambda: runner.step(req_ids, rows))) <= SLACK
    assert runner.scratch_bytes() == pytest.approx(for_one_row, abs=SLACK)


def test_reserve_takes_the_scratch_memory_of_the_costliest_request(new_thread):
    runner, row = Runner(VOCAB_SIZE), torch.zeros(1, VOCAB_SIZE)
    least = runner.scratch_bytes()
    reserved = growth(lambda: new_thread(runner.reserve))
    runner.add_request("a", [0], SamplingParams(**BUSY, logprobs=-1))
    assert growth(lambda: new_thread(lambda: runner.step(["a"], row))) <= SLACK
    assert least < runner.scratch_bytes() == pytest.approx(reserved, abs=SLACK)


def test_a_history_may_fill_the_default_max_model_len():
    runner = start(4, [1] * (2**20 - 1), temperature=0, repetition_penalty=2, dry_multiplier=1)
    lists = runner.step(["a"], torch.tensor([[0.0, 1, 0.5, 0]])).tolists()
    assert (lists.sampled_token_ids, lists.finish_reasons) == ([[2]], ["length"])
