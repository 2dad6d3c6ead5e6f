"""Tests against SGLang itself, on a machine with no GPU. `ci/sglang` installs it and runs them."""

import contextlib
import os
import sys
from importlib import metadata
from pathlib import Path

import pytest

HERE = Path(__file__).parent

if not list(metadata.distributions(name="sglang")):
    collect_ignore_glob = ["*.py"]  # SGLang is optional.
else:
    # The tiny model and the running of a server are shared with vLLM's tests.
    sys.path[:0] = [str(HERE / "site"), str(HERE.parent / "vllm")]
    os.environ.update(
        SGLANG_USE_CPU_ENGINE="1",
        SGLANG_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        DO_NOT_TRACK="1",
        TORCHDYNAMO_DISABLE="1",
        OMP_NUM_THREADS="1",
    )


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from harness.models import save_tiny_model

    # SGLang's Llama has no data-parallel attention.
    return save_tiny_model(tmp_path_factory.mktemp("tiny_model"), family="qwen3")


@pytest.fixture(scope="session")
def stock(tiny_model, tmp_path_factory):
    """Stock SGLang's replies."""
    from sglang_checks import FILTERED, GREEDY, PROCESSORS, UNSAMPLED, WITH_PROCESSOR
    from sglang_servers import generate_all, post, serve

    with serve(tiny_model, tmp_path_factory.mktemp("stock"), *PROCESSORS) as server:
        assert "samples for SGLang" not in server.log.read_text()
        return {
            "greedy": generate_all(server, GREEDY),
            "filtered": generate_all(server, FILTERED),
            "others": [post(server, body).json() for body in (WITH_PROCESSOR, *UNSAMPLED)],
        }


@pytest.fixture(scope="session")
def drawn(tiny_model):
    """A plain `Runner`'s tokens for the seeded requests."""
    from sglang_checks import SEEDED
    from sglang_servers import seeded_tokens

    return seeded_tokens(tiny_model, SEEDED)


@pytest.fixture
def make_engine(monkeypatch):
    """Publish settings, and return an `Engine` under them. What the adapter changes is put back."""
    from sglang.srt.runtime_context import get_context, get_parallel
    from sglang.srt.sampling.sampling_batch_info import SamplingFacts
    from sglang_in_process import Engine

    from samedraw._adapter.hooks import wrap
    from samedraw.sglang import speculation

    def wrap_for_now(owner, name, around):
        monkeypatch.setattr(owner, name, getattr(owner, name))
        wrap(owner, name, around)

    monkeypatch.setattr(speculation, "wrap", wrap_for_now)
    monkeypatch.setattr(SamplingFacts, "edits_logits", SamplingFacts.edits_logits)
    with contextlib.ExitStack() as stack:

        def make(is_last_rank=True, **settings):
            stack.enter_context(get_context().override_server_args(**settings))
            stack.enter_context(get_parallel().override(tp_rank=0, pp_rank=0, pp_size=1))
            return Engine(is_last_rank)

        yield make
