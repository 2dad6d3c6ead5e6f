"""`samedraw info`: what this build can do on this machine."""

import argparse

import samedraw
from samedraw import _C
from samedraw.cli import terminal


def run(args: argparse.Namespace) -> int:
    info = samedraw.info()
    if args.json:
        terminal.print_json(info)
        return 0
    rows = [
        ("samedraw", info["version"]),
        ("torch", info["torch"]),
        ("instruction set", f"{info['isa']} (available: {', '.join(_C.supported_isas())})"),
        ("CUDA", ", ".join(f"sm_{arch}" for arch in info["cuda_archs"]) or "not built"),
        ("NCCL", "available" if info["nccl"] else "not available"),
    ]
    terminal.console().print(terminal.labelled(rows))
    return 0
