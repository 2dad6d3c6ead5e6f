"""Turns a step's modelled cycles into an estimate of its time on an H200.

The model of cycles has no DRAM and no cost for a launch. These add both, the same for any sampler.
"""

from collections.abc import Sequence
from statistics import linear_regression
from typing import Any

# Release 0.1.0 on an H200, for one row: the modelled cycles of its second launch, and the measured
# microseconds of both launches.
MEASURED = {
    "greedy": (9_000, 8.7),
    "chat": (29_000, 25.5),
    "plain": (124_000, 68.0),
    "nucleus": (61_000, 45.0),
    "rollout": (209_000, 120.0),
}
SUMMARY_CYCLES = 1_200  # the first launch
MICROS_PER_CYCLE, _FIXED = linear_regression(*zip(*MEASURED.values(), strict=True))
MICROS_PER_LAUNCH = (_FIXED - SUMMARY_CYCLES * MICROS_PER_CYCLE) / 2
BYTES_PER_MICRO = 4.3e6  # 90% of the H200's 4.8 TB/s
L2_BYTES = 50 << 20


def estimate_micros(launches: Sequence[dict[str, Any]], *, by_launch: bool = True) -> float:
    """Each launch takes a fixed time, and then the longer of its cycles and its use of DRAM.

    A launch that fits the L2 cache finds there as many bytes as any earlier launch touched.
    Every measured step had two launches, so the fixed time may as well be a step's. Without
    `by_launch` it is taken as that.
    """
    micros, cached = MICROS_PER_LAUNCH * (len(launches) if by_launch else 2), 0
    for launch in launches:
        touched = launch["bytes_touched"]
        from_dram = touched if touched > L2_BYTES else touched - min(cached, touched)
        micros += max(launch["cycles"] * MICROS_PER_CYCLE, from_dram / BYTES_PER_MICRO)
        cached = max(cached, touched)
    return micros
