"""Seeds for rollouts that must differ from one another, and still be repeatable."""

from typing import SupportsIndex

from samedraw import _C


def derive_seed(*parts: SupportsIndex | str) -> int:
    """Hash integers and strings to a seed in [0, 2**63), which is the same in every release.

    Name all that should make a completion differ, as in `derive_seed("run-7", step, row)`. Nearby
    parts give unrelated seeds.
    """
    return _C.derive_seed(parts)
