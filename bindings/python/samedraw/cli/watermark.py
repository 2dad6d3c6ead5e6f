"""Read a watermark from the flags. Its keys come from files, and no message quotes them."""

import argparse
import re

from samedraw import Watermark
from samedraw.cli.files import read_text

_SETTINGS = ("scheme", "context_width", "second_key_file", "alpha", "max_probability")


def read_watermark(args: argparse.Namespace) -> Watermark | None:
    """The watermark that the flags describe, if they name a key."""
    given = {name: getattr(args, f"watermark_{name}") for name in _SETTINGS}
    given = {name: value for name, value in given.items() if value is not None}
    if args.watermark_key_file is None:
        if given:
            raise ValueError(f"a watermark's {min(given)} needs --watermark-key-file")
        return None
    key = _read_key(args.watermark_key_file, "--watermark-key-file", args.watermark_scheme)
    if (path := given.pop("second_key_file", None)) is not None:
        if args.watermark_scheme != "sglang":
            raise ValueError(
                "a second key needs --watermark-scheme sglang; for vllm's, give --watermark-alpha"
            )
        given["second_key"] = _read_key(path, "--watermark-second-key-file", "sglang")
    return Watermark(key=key, **given)


def _read_key(path: str, flag: str, scheme: str | None) -> int:
    """Read a key in the base that the scheme's engine uses, so that both can share its file."""
    try:
        text = read_text(path).strip().lower()
    except ValueError:  # Its message has the path, which may be the key itself.
        raise ValueError(f"{flag} must name a text file that can be read") from None
    if re.fullmatch(f"(0x){'?' if scheme == 'sglang' else ''}[0-9a-f]{{1,16}}", text):
        return int(text, 16)
    if scheme != "sglang" and re.fullmatch("[0-9]{1,20}", text):
        return int(text)
    form = "up to 16 hexadecimal digits" if scheme == "sglang" else "a decimal integer, or 0x..."
    raise ValueError(f"the file of {flag} must hold {form}, and nothing else")
