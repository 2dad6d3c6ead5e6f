"""The benchmarks behind `samedraw bench`. Costs are multiples of one read of the same logits."""

# Each suite's function. They are given by name so that `--help` can list them without torch.
SUITES = {
    "workloads": "samedraw.bench.standard:workloads",
    "inputs": "samedraw.bench.standard:inputs",
    "threads": "samedraw.bench.standard:two_threads",
    "overhead": "samedraw.bench.calls:overhead",
    "scaling": "samedraw.bench.shapes:scaling",
    "cliffs": "samedraw.bench.shapes:cliffs",
    "controls": "samedraw.bench.controls:controls",
    "repeats": "samedraw.bench.controls:repeats",
    "watermarks": "samedraw.bench.controls:watermarks",
    "growth": "samedraw.bench.growth:growth",
    "score": "samedraw.bench.scoring:scoring",
    "gradient": "samedraw.bench.scoring:gradient",
    "named-ids": "samedraw.bench.scoring:named_ids",
    "hidden": "samedraw.bench.scoring:hidden",
    "hidden-ranks": "samedraw.bench.scoring:hidden_on_ranks",
}
