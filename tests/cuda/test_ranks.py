"""The device's side of every layout: the CUDA kernels in the harness, on ranks joined by Gloo."""

from cuda.conftest import load_harness, on_harness
from dp.processes import on_ranks
from samedraw import dp
from samedraw.dp import parity
from samedraw.dp.parity.drivers import DRIVERS
from samedraw.dp.parity.script import write_script


def differences(rank, script):
    with on_harness(rank) as device:
        return {layout: parity.check(script, layout, dp.Group(), device) for layout in DRIVERS}


def test_every_layout_gives_the_cpus_lists():
    load_harness()
    script = write_script(vocab_size=211, num_steps=20, seed=5)
    assert on_ranks(2, differences, script) == [dict.fromkeys(DRIVERS)] * 2
