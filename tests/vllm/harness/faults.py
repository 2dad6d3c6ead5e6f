"""Ways to get a bad request past samedraw's checks, and to make a good one fail."""

from unittest import mock

import torch
from vllm.v1.engine.input_processor import InputProcessor

from harness import engine as engines
from samedraw.vllm import admission


def without_front_end():
    """As under vLLM's Rust front end, or in a process that has not run the plugin."""
    return mock.patch.object(
        InputProcessor, "process_inputs", InputProcessor.process_inputs.__wrapped__
    )


def without_checks():
    return mock.patch.object(admission, "check_request", return_value=None)


def nan_logits(engine):
    """Put one NaN in each row."""
    model = engines.model_runner(engine).model
    compute, column = model.compute_logits, torch.tensor([3])
    return mock.patch.object(
        model, "compute_logits", lambda states: compute(states).index_fill(1, column, torch.nan)
    )
