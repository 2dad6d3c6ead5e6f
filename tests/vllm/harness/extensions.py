"""Users' own additions to vLLM, which samedraw must not displace."""

from vllm.v1.core.sched.scheduler import Scheduler

from harness import RUNNER

FORCED_ID = 70


class OwnScheduler(Scheduler):
    pass


if RUNNER == "v1":
    from vllm.v1.sample.logits_processor import LogitsProcessor
else:
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor


class ForceOneToken(LogitsProcessor):
    """Has the methods of both runners' interfaces."""

    def __init__(self, *_):
        pass

    def is_argmax_invariant(self):
        return False

    def update_state(self, _):
        pass

    def add_request(self, *_):
        return True

    def apply(self, logits, *_):
        logits[:, FORCED_ID] = 1000
        return logits
