"""Adaptive verification, in which the device decides how many of each request's drafts are run.

`Runner.step` takes its layout from the host, which knows only the drafts that were scheduled. So
the logits are spread over that layout. A draft that was cut is -1, and its row is never reached.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch


def source_rows(batch: InputBatch) -> torch.Tensor:
    """For each scheduled row, its row of the logits. A cut draft gets its request's last row."""
    scheduled, computed = batch.cu_num_logits_np, batch.cu_num_logits
    requests = np.repeat(np.arange(batch.num_reqs), np.diff(scheduled))
    places = np.arange(scheduled[-1]) - scheduled[requests]
    on_host = torch.tensor(np.stack((requests, places)), device="cpu", pin_memory=computed.is_cuda)
    request, place = on_host.to(computed.device, non_blocking=True)
    return torch.minimum(computed[request] + place, computed[1:][request] - 1)
