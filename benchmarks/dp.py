"""Times `gather` against pickled lists, and counts what each layout moves in a step.

python benchmarks/dp.py [--ranks 2] [--rows 256] [--repeats 200]
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from samedraw import Runner, SamplingParams, dp

VOCAB_SIZE = 128_256
PARAMS = SamplingParams(temperature=0.7, top_k=50, top_p=0.9, logprobs=5)


def with_requests(runner, req_ids):
    for req_id in req_ids:
        runner.add_request(req_id, [1, 2, 3], PARAMS)
    return runner


def median_microseconds(calls, repeats):
    """The calls take turns, so that a change in the machine's load falls on all of them."""
    seconds = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            dist.barrier()
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return {name: 1e6 * statistics.median(times) for name, times in seconds.items()}


def compare_with_pickle(out, repeats):
    def pickled():
        lists = [None] * dist.get_world_size()
        dist.all_gather_object(lists, out.tolists())

    times = median_microseconds(
        {
            "all_gather_object(out.tolists())": pickled,
            "gather(out).tolists()": lambda: dp.gather(out).tolists(),
            "gather(out)": lambda: dp.gather(out),
        },
        repeats,
    )
    baseline = next(iter(times.values()))
    return [f"| `{name}` | {us:,.0f} | {baseline / us:.1f} |" for name, us in times.items()]


def count_traffic(group, req_ids, own, logits):
    """One step of each layout, with no arrivals: its collectives, and all ranks' bytes."""
    rank, size = group.rank, group.size
    local, whole = (with_requests(Runner(VOCAB_SIZE, len(req_ids)), ids) for ids in (own, req_ids))

    def merged():
        batch = dp.gather_requests(whole, own, group=group)
        out = batch and whole.step(batch.req_ids, logits)
        dp.scatter(out, batch and batch.req_ids_per_rank, group)

    def sharded(layout, share):
        runner = dp.ShardedRunner(VOCAB_SIZE, len(req_ids), group=group, layout=layout)
        with_requests(runner, req_ids)
        return lambda: runner.step(req_ids, share)

    width = -(-VOCAB_SIZE // size)
    padded = torch.nn.functional.pad(logits, (0, width * size - VOCAB_SIZE))
    steps = {
        "gather": lambda: dp.gather(local.step(own, logits[rank::size]), group),
        "merged": merged,
        "rows": sharded("rows", logits[rank::size]),
        "replicated": sharded("replicated", logits),
        "vocab": sharded("vocab", padded.split(width, dim=1)[rank]),
    }
    lines = []
    for name, step in steps.items():
        before = group.traffic
        step()
        after = group.traffic
        sent = torch.tensor(after.bytes - before.bytes)
        dist.all_reduce(sent)
        lines.append(f"| {name} | {after.collectives - before.collectives} | {int(sent):,} |")
    return lines


def on_rank(rank, args, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=args.ranks)
    torch.manual_seed(0)
    logits = (3 * torch.randn(args.rows, VOCAB_SIZE)).bfloat16()
    req_ids = [f"request-{row:08}" for row in range(args.rows)]
    own = req_ids[rank :: args.ranks]
    out = with_requests(Runner(VOCAB_SIZE, args.rows), own).step(own, logits[rank :: args.ranks])
    lines = [
        f"{args.ranks} ranks on Gloo, {args.rows} rows in all, 5 logprobs, bf16 x {VOCAB_SIZE:,}\n",
        "| Call | Median microseconds | Times as fast |\n|---|---|---|",
        *compare_with_pickle(out, args.repeats),
        "\n| Layout | Collectives | Bytes sent, all ranks together |\n|---|---|---|",
        *count_traffic(dp.Group(), req_ids, own, logits),
    ]
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=200)
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (args, Path(folder, "store").as_uri()), args.ranks)


if __name__ == "__main__":
    main()
