import os

# Before torch loads. Threads that spin while they wait make a model crawl on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL reports each trainer that is made.

import pytest
import torch

pytest.register_assert_rewrite("reference")


@pytest.fixture
def set_threads():
    """Sets the size of torch's thread pool, which samedraw uses, for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def each_isa():
    """Iterating over `each_isa()` selects each instruction set that this processor has."""
    from samedraw import _C, info

    def select():
        for name in _C.supported_isas():
            _C.set_isa(name)
            assert info()["isa"] == name
            yield name

    before = info()["isa"]
    yield select
    _C.set_isa(before)


@pytest.fixture(scope="session")
def small_model():
    """A real model in fp32, and its tokenizer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.eval().requires_grad_(False), AutoTokenizer.from_pretrained(name)
