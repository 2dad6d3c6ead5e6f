"""tests/cases.json: small inputs whose results were worked out apart from this model."""

import json
from pathlib import Path

import numpy as np
import torch

from reference.compare import assert_close


def _decode(value):
    """Undoes JSON's spelling of non-finite numbers and of integer keys."""
    if isinstance(value, dict):
        return {int(k) if k.lstrip("-").isdigit() else k: _decode(v) for k, v in value.items()}
    if isinstance(value, list):
        return [_decode(item) for item in value]
    return float(value) if value in ("nan", "inf", "-inf") else value


_FILE = _decode(json.loads((Path(__file__).parents[1] / "cases.json").read_text()))
CASES, REFUSED = _FILE["cases"], _FILE["refused"]


def case_logits(case, rows):
    return torch.tensor(rows, dtype=torch.float32).to(getattr(torch, case["dtype"]))


def case_grammar(case, step, req_id):
    ids = np.arange(case["vocab_size"])
    return np.isin(ids, step.get("grammar", {}).get(req_id, ids))


def assert_expected_logprobs(expected, logprob, rank, top, named):
    assert rank == expected["rank"]
    assert_close(logprob, expected["logprob"])
    for got, want in ((top, expected["top"]), (named, expected["named"])):
        assert [token for token, _ in got] == [token for token, _ in want]
        assert_close([value for _, value in got], [value for _, value in want])
