"""Saved runs: JSON Lines with a header, a line for each exchange, and a last line."""

from pathlib import Path
from typing import BinaryIO, Literal, TypeVar

from pydantic import BaseModel, RootModel, ValidationError

import samedraw
from samedraw.check.records import CheckError, Exchange, Run, Server, first_problem
from samedraw.check.replay import sampling_params

VERSION = 1
_LONGEST_LINE = 2**25
_Model = TypeVar("_Model", bound=BaseModel)


class _Format(BaseModel):
    format: Literal["samedraw check"]
    version: int


class _Header(_Format):
    samedraw: str
    seed: int
    server: Server


class _End(BaseModel):
    unfinished: str | None
    exchanges: int | None = None


class _Kind(RootModel[dict[str, object]]):
    """Any JSON object."""


class Writer:
    """Flushes each line at once, so that a run that is killed keeps what it had."""

    def __init__(self, file: BinaryIO, run: Run) -> None:
        self._file = file
        header = _Header(
            format="samedraw check",
            version=VERSION,
            samedraw=samedraw.__version__,
            seed=run.seed,
            server=run.server,
        )
        self._write(header.model_dump_json())

    def add(self, exchange: Exchange) -> None:
        self._write(exchange.model_dump_json(exclude_defaults=True))

    def end(self, run: Run) -> None:
        self._write(_End(unfinished=run.unfinished, exchanges=len(run.exchanges)).model_dump_json())

    def _write(self, line: str) -> None:
        self._file.write(line.encode() + b"\n")
        self._file.flush()


def load(path: Path) -> Run:
    """Read a saved run. One whose end is missing is read as far as it goes."""
    try:
        with path.open("rb") as file:
            return _read(file)
    except FileNotFoundError:
        raise CheckError(f"{path} is neither a file nor a URL that starts with http://") from None
    except OSError as error:
        raise CheckError(f"cannot read {path}: {error.strerror}") from None
    except CheckError as error:
        raise CheckError(f"{path}: {error}") from None


def _read(file: BinaryIO) -> Run:
    first = file.readline(_LONGEST_LINE).removeprefix(b"\xef\xbb\xbf")
    try:
        version = _Format.model_validate_json(first).version
    except ValidationError:
        raise CheckError("this is not a run that `samedraw check --save` wrote") from None
    if version > VERSION:
        raise CheckError(
            f"its format is version {version}, and this samedraw reads up to {VERSION}: upgrade it"
        )
    header = _parse(_Header, first, 1)
    run = Run(header.server, header.seed)
    end = None
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 2):
        if line.isspace():
            continue
        if end is not None:
            raise CheckError(f"line {number} comes after the run's end: keep each run in its file")
        try:
            is_exchange = "probe" in _parse(_Kind, line, number).root
        except CheckError:
            if line.endswith(b"\n") or file.read(1):
                raise
            break  # The writer was killed in the middle of this line.
        if is_exchange:
            run.exchanges.append(_exchange(line, number))
        else:
            end = _parse(_End, line, number)
    if end and end.exchanges not in (None, found := len(run.exchanges)):
        raise CheckError(f"it is damaged: it has {found} replies of the {end.exchanges} saved")
    run.unfinished = end.unfinished if end else "the saved run was cut short"
    return run


def _exchange(line: bytes, number: int) -> Exchange:
    exchange = _parse(Exchange, line, number)
    probe = exchange.probe
    try:
        for changes in ({}, *(rule.changes for rule in probe.wrong_rules)):
            sampling_params(probe.params | changes)
    except (ValueError, TypeError, AttributeError) as error:
        raise CheckError(f"line {number} is damaged: {error}") from None
    return exchange


def _parse(model: type[_Model], line: bytes, number: int) -> _Model:
    try:
        return model.model_validate_json(line)
    except ValidationError as error:
        raise CheckError(f"line {number} is damaged: {first_problem(error)}") from None
