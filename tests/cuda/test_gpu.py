"""What only a real GPU can show: torch's streams, graphs and allocator, and tensors past 4 GiB."""

import gc
import pickle

import pytest
import torch

from samedraw import Runner, SamplingParams, dp, sample

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

VOCAB = 32003
REQUESTS = {
    "chat": SamplingParams(temperature=0.7, top_k=50, top_p=0.9, logprobs=2),
    "plain": SamplingParams(),
    "penalised": SamplingParams(repetition_penalty=1.5, frequency_penalty=0.5, logprobs=1),
    "dry": SamplingParams(temperature=0, dry_multiplier=0.8),
}
COSTLY = SamplingParams(repetition_penalty=1.5, dry_multiplier=0.8)
A_MOMENT = 2**28  # cycles


def twins(names=tuple(REQUESTS), device="cuda"):
    runners = Runner(VOCAB, seed=1), Runner(VOCAB, device=device, seed=1)
    add(runners, names)
    return runners


def add(runners, names):
    for runner in runners:
        for name in names:
            runner.add_request(name, [1, 2, 3, 1, 2], REQUESTS[name])


def logits_for(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (4 * torch.randn(rows, VOCAB, generator=generator)).bfloat16()


def keep_stream_busy(cycles=2**31 - 1):
    """Returns an event that is not reached for a while: by default, a second or so."""
    torch.cuda._sleep(cycles)
    return torch.cuda.current_stream().record_event()


def test_the_host_runs_steps_ahead_without_waiting():
    (cpu, gpu), logits = twins(), logits_for(4)
    on_gpu, orders = logits.cuda(), [list(REQUESTS), list(REQUESTS)[::-1]] * 30
    gpu.step(orders[0], on_gpu, commit=False).tolists()
    reached = keep_stream_busy()
    outputs = [gpu.step(order, on_gpu) for order in orders]
    assert not reached.query()
    for order, out in zip(orders, outputs, strict=True):
        assert out.sampled_token_ids.device == on_gpu.device
        assert out.tolists() == cpu.step(order, logits).tolists()


def test_lists_do_not_wait_for_later_work():
    (cpu, gpu), logits, names = twins(), logits_for(4), list(REQUESTS)
    out = gpu.step(names, logits.cuda())
    reached = keep_stream_busy()
    lists = out.tolists()
    assert not reached.query()
    assert lists == cpu.step(names, logits).tolists()


def test_a_step_follows_torchs_current_stream_and_the_step_before_it():
    (cpu, gpu), logits, names = twins(), logits_for(4), list(REQUESTS)
    ready, late = logits.cuda(), torch.zeros_like(logits, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_stream_busy()
        late.copy_(ready)
        first = gpu.step(names, late)
    with torch.cuda.stream(torch.cuda.Stream()):
        second = gpu.step(names, ready)
    assert first.tolists() == cpu.step(names, logits).tolists()
    assert second.tolists() == cpu.step(names, logits).tolists()


def test_a_captured_run_replays_for_other_requests():
    cpu, gpu = runners = twins(["chat"])
    logits = logits_for(4).cuda()
    batch = gpu.prepare(["chat", None, None, None], logprobs_width=2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = gpu.run(batch, logits)
    add(runners, ["plain", "penalised", "dry"])
    for step in range(300):
        names = ["dry", "chat" if step % 2 else None, "penalised", "plain"]
        fresh = logits_for(4, step % 5)
        logits.copy_(fresh)
        gpu.prepare(names, out=out)
        graph.replay()
        assert out.tolists() == cpu.step(names, fresh).tolists()


@pytest.mark.parametrize("read", [lambda out: out, lambda out: pickle.loads(pickle.dumps(out))])
@pytest.mark.parametrize("stream", ["default_stream", "Stream"])
def test_a_captured_output_is_read_after_each_replay_on_the_current_stream(stream, read):
    (cpu, gpu), logits = twins(["plain"]), torch.zeros(1, VOCAB)
    batch, on_gpu, graph = gpu.prepare(["plain"]), logits.cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = gpu.run(batch, on_gpu)
    with torch.cuda.stream(getattr(torch.cuda, stream)()):
        for _ in range(3):
            keep_stream_busy(A_MOMENT)
            graph.replay()
            assert read(out).tolists() == cpu.step(["plain"], logits).tolists()


# Each queues its work, and returns what fetches the result.
DEVICE_READERS = {
    "merge": lambda out: dp.merge([out]).tolists,
    "split": lambda out: dp.split(out, [["a"]])[0].tolists,
    "kept_tensors": lambda out: out.kept_tensors.token_ids.tolist,
}


@pytest.mark.parametrize("late", ["writer", "reader"])
@pytest.mark.parametrize("read", DEVICE_READERS.values(), ids=DEVICE_READERS)
def test_an_output_is_read_on_another_stream_after_its_step_and_before_its_reuse(read, late):
    (cpu, gpu), logits = twins([]), logits_for(1)
    on_gpu, streams = logits.cuda(), {"writer": torch.cuda.Stream(), "reader": torch.cuda.Stream()}
    for runner in cpu, gpu:
        runner.add_request("a", [1], SamplingParams(top_k=9, return_sampling_mask=True))
    # The first round loads kernels and fills torch's cache, either of which may wait for the GPU.
    for scale in 1, -1:
        on_gpu.copy_(scale * logits)
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[late]):
            keep_stream_busy(A_MOMENT)
        with torch.cuda.stream(streams["writer"]):
            out = gpu.step(["a"], on_gpu)
            size = out.num_sampled.untyped_storage().nbytes()
        with torch.cuda.stream(streams["reader"]):
            fetch = read(out)
        with torch.cuda.stream(streams["writer"]):
            del out
            gpu.prepare(["a"])  # which gives torch the memory back
            torch.zeros(size, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
        assert fetch() == read(cpu.step(["a"], scale * logits))()


def torchs_bytes():
    gc.collect()
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


def test_scratch_memory_is_torchs_and_follows_the_requests():
    on_gpu = logits_for(1).cuda()
    before, (_, gpu) = torchs_bytes(), twins(["plain"])
    least = gpu.scratch_bytes()
    gpu.add_request("costly", [1], COSTLY)
    assert gpu.scratch_bytes() > least + 12 * VOCAB
    assert torchs_bytes() - before == pytest.approx(gpu.scratch_bytes(), abs=3)
    gpu.remove_request("costly")
    for _ in range(128):
        gpu.step(["plain"], on_gpu)
    assert torchs_bytes() - before == pytest.approx(least, abs=3)
    del _, gpu
    assert torchs_bytes() == before


def test_reserved_scratch_memory_serves_any_request_and_stays():
    _, gpu = twins([])
    gpu.reserve()
    reserved = gpu.scratch_bytes()
    gpu.add_request("costly", [1], COSTLY)
    gpu.step(["costly"] + [None] * 2999, logits_for(1).cuda().expand(3000, -1)).tolists()
    assert gpu.scratch_bytes() == reserved
    gpu.remove_request("costly")
    assert gpu.scratch_bytes() == reserved


def test_torch_does_not_reuse_scratch_memory_that_another_stream_has_yet_to_write():
    (cpu, gpu), logits = twins(["penalised"]), logits_for(1)
    on_gpu, size = logits.cuda(), gpu.scratch_bytes()
    torch.zeros(size, dtype=torch.uint8, device="cuda")  # loads that kernel
    gpu.step(["penalised"], on_gpu, commit=False).tolists()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_stream_busy(A_MOMENT)
        out = gpu.step(["penalised"], on_gpu)
    del gpu
    reused = [torch.zeros(size, dtype=torch.uint8, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    assert not any(block.any() for block in reused)
    assert out.tolists() == cpu.step(["penalised"], logits).tolists()


def test_a_captured_grammar_keeps_its_scratch_memory_when_the_rest_shrinks():
    (cpu, gpu), logits = twins(["plain"]), logits_for(1)
    mask = torch.full((1, (VOCAB + 31) // 32), 0x55555555, dtype=torch.int32)
    gpu.add_request("costly", [1], COSTLY)
    batch, tensors = gpu.prepare(["plain"]), (logits.cuda(), mask.cuda())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = gpu.run(batch, *tensors)
    most = gpu.scratch_bytes()
    gpu.remove_request("costly")
    for _ in range(140):
        gpu.prepare(["plain"], out=out)
        graph.replay()
        assert out.tolists() == cpu.step(["plain"], logits, mask).tolists()
    assert gpu.scratch_bytes() < most


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_step_inside_a_capture_is_refused():
    (cpu, gpu), logits = twins(), logits_for(1)
    on_gpu = logits.cuda()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="captured"):
        gpu.step(["chat"], on_gpu)
    assert gpu.step(["chat"], on_gpu).tolists() == cpu.step(["chat"], logits).tolists()


@pytest.mark.parametrize("rows", [1, 200, 3000])
def test_few_and_many_rows_agree_with_the_cpu(rows):
    logits, params = logits_for(rows), [*REQUESTS.values()] * rows
    options = {"positions": [0] * rows, "seed": 1}
    got, want = (sample(x, params[:rows], **options) for x in (logits.cuda(), logits))
    assert got.tolists() == want.tolists()


def test_a_row_past_2_to_the_31_elements_is_read():
    if torch.cuda.mem_get_info()[0] < 5 * 2**30:
        pytest.skip("needs 5 GiB of free GPU memory")
    memory = torch.zeros(2**31 + 8 + VOCAB, dtype=torch.bfloat16, device="cuda")
    logits = memory.as_strided((2, VOCAB), (2**31 + 8, 1))
    logits[1, 77] = 1
    assert sample(logits, SamplingParams(temperature=0)).tolists().sampled_token_ids == [[0], [77]]


def test_an_output_pickles():
    out = twins()[1].step(list(REQUESTS), logits_for(4).cuda())
    assert pickle.loads(pickle.dumps(out)).tolists() == out.tolists()


def test_a_runner_on_another_gpu_leaves_the_current_one_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    (cpu, gpu), logits = twins(device="cuda:1"), logits_for(1)
    assert gpu.step(["chat"], logits.to("cuda:1")).tolists() == cpu.step(["chat"], logits).tolists()
    assert torch.cuda.current_device() == 0
