"""A vLLM server's tokens per second at top_p 0.9, with and without samedraw's worker.

After `ci/vllm setup`, run `OMP_NUM_THREADS=2 ci/vllm python cpu v1 benchmarks/vllm_server.py`.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import WORKER
from harness.server import Server, serve

CONCURRENCY = 32
# The tests turn torch.compile off to start sooner, but vLLM's sampler is entitled to it.
ENVIRONMENT = {"TORCHDYNAMO_DISABLE": "0"}


def tokens_per_second(server: Server, max_tokens: int) -> float:
    client = server.client

    def complete(i: int) -> int:
        return client.completions.create(
            model=server.model,
            prompt=f"Story number {i}:",
            top_p=0.9,
            max_tokens=max_tokens,
            extra_body={"ignore_eos": True},
        ).usage.completion_tokens

    start = time.perf_counter()
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        num_tokens = sum(pool.map(complete, range(CONCURRENCY)))
    return num_tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    rates = []
    for name, flags in (("vLLM", ()), ("samedraw", ("--worker-cls", WORKER))):
        with (
            tempfile.TemporaryDirectory() as folder,
            serve(args.model, Path(folder, "log"), *flags, environment=ENVIRONMENT) as server,
        ):
            tokens_per_second(server, 2)
            rounds = (tokens_per_second(server, args.max_tokens) for _ in range(args.rounds))
            rates.append(statistics.median(rounds))
        print(f"{name}: {rates[-1]:.1f} tokens/s, {CONCURRENCY} concurrent requests", flush=True)
    print(f"ratio: {rates[1] / rates[0]:.2f}")


if __name__ == "__main__":
    main()
