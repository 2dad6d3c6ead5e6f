"""The benchmarks behind `samedraw bench`. Costs are multiples of one read of the same logits."""

# Each is the name of a function in standard.py. They are here so that `--help` needs no torch.
SUITES = ("workloads", "inputs", "threads")
