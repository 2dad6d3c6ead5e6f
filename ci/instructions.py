"""Fail if a standard workload takes more instructions a row than tests/instructions records.

The counts are callgrind's, inside `Runner::step`, on the AVX2 kernels. They hold for one toolchain.
With another, this says so and exits with 77, which stands for "skipped".
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from samedraw import _C
from samedraw.bench.workloads import VOCAB_SIZE, WORKLOADS, Workload, make_logits

ROOT = Path(__file__).resolve().parents[1]
RECORD = ROOT / "tests" / "instructions" / "record.json"
MARGIN = 0.02
ROWS = 32
SKIPPED = 77
# callgrind counts each byte of a `rep movsb` or `rep stosb`, which glibc uses on some processors.
TUNABLES = ":".join(f"glibc.cpu.x86_rep_{name}_threshold={2**30}" for name in ("movsb", "stosb"))


def count(program: Path, workload: Workload, logits: Path) -> int:
    """Return the instructions that a row of this workload takes."""
    profile = logits.with_name("callgrind.out")
    callgrind = ["valgrind", "--tool=callgrind", "--quiet", "--toggle-collect=*counted_step*"]
    fields = [str(word) for item in workload.params.to_dict().items() for word in item]
    lines = [ids for history in workload.histories(ROWS, VOCAB_SIZE) for ids in history]
    command = [program, logits, str(VOCAB_SIZE), *fields]
    subprocess.run(
        [*callgrind, f"--callgrind-out-file={profile}", *command],
        input="".join(" ".join(map(str, ids)) + "\n" for ids in lines),
        text=True,
        env=os.environ | {"GLIBC_TUNABLES": TUNABLES},
        check=True,
    )
    total = int(re.search(r"^summary: (\d+)", profile.read_text(), re.MULTILINE)[1])
    if total == 0:
        sys.exit(f"callgrind found no function counted_step in {program}")
    return round(total / ROWS)


def count_all(program: Path) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        logits = Path(folder, "logits")
        make_logits(ROWS).view(torch.int16).numpy().tofile(logits)
        return {name: count(program, workload, logits) for name, workload in WORKLOADS.items()}


def compare(counts: dict[str, int], recorded: dict[str, int]) -> bool:
    """Print both, and return whether every count is within the margin."""
    if counts.keys() != recorded.keys():
        print(f"The workloads are {list(counts)}, but the record has {list(recorded)}")
        return False
    print(f"{'Workload':<10}{'Recorded':>12}{'Now':>12}{'Change':>9}")
    changes = {name: now / recorded[name] - 1 for name, now in counts.items()}
    for name, change in changes.items():
        note = "  TOO MANY" if change > MARGIN else "  record this gain" if change < -MARGIN else ""
        print(f"{name:<10}{recorded[name]:>12,}{counts[name]:>12,}{change:>+9.1%}{note}")
    return max(changes.values()) <= MARGIN


def skip(reason: str) -> int:
    print(f"SKIPPED, with no instruction counted: {reason}")
    return SKIPPED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder with the tests, such as build/dev")
    parser.add_argument("--record", action="store_true", help="write the record anew")
    arguments = parser.parse_args()
    folder = arguments.build.resolve() / "tests" / "instructions"

    if "avx2" not in _C.supported_isas():
        return skip("this processor has no AVX2")
    # The environment's own cmake, if it has one, as under `make`.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(["cmake", "--build", arguments.build, "--target", "workload_step"], check=True)
    toolchain = (folder / "toolchain.txt").read_text().strip()
    record = {} if arguments.record else json.loads(RECORD.read_text())
    if not arguments.record and record["toolchain"] != toolchain:
        return skip(f"the record is for {record['toolchain']}, but this build is {toolchain}")

    subprocess.run([ROOT / "ci" / "packages", "valgrind"], check=True)
    counts = count_all(folder / "workload_step")
    if arguments.record:
        text = json.dumps({"toolchain": toolchain, "instructions_per_row": counts}, indent=2)
        RECORD.write_text(text + "\n")
        print(text)
    elif not compare(counts, record["instructions_per_row"]):
        print(f"A count may pass its record by {MARGIN:.0%}. If more is meant, run with --record.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
