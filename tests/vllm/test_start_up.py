"""What is checked before a model loads."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm
from harness import WORKER
from harness import engine as engines
from harness.engine import NGRAM, complete, only_v2
from vllm.exceptions import VLLMValidationError

from samedraw.errors import DeviceUnavailableError
from samedraw.vllm import Worker, support

NEXT = f"{support.NEWEST[0]}.{support.NEWEST[1] + 1}.0rc1"


class OwnWorker(Worker):
    pass


@pytest.mark.parametrize("version", ["0.31.0", "0.3.3", "dev"])
def test_an_old_release_is_refused_by_name(monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", version)
    with pytest.raises(RuntimeError, match=f"does not support vLLM {version}; .* 0.32 to"):
        vllm.LLM("no such model", worker_cls=WORKER)


def test_a_newer_release_starts_and_is_said_to_be_untested(tiny_model, monkeypatch, log):
    monkeypatch.setattr(vllm, "__version__", NEXT)
    with engines.start(tiny_model) as engine:
        assert list(complete(engine, allowed_token_ids=[5]).token_ids) == [5] * 6
    assert log.getvalue().count(f"untested with vLLM {NEXT}") == 1


@only_v2
def test_a_release_that_has_changed_a_hooked_method_does_not_start(tiny_model, monkeypatch):
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    monkeypatch.setattr(GPUModelRunner, "_remove_request", lambda self, req_id, wave: None)
    with (
        pytest.raises(RuntimeError, match="_remove_request has other arguments: req_id, wave"),
        engines.start(tiny_model),
    ):
        pass


SYNTHETIC = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"use_fp64_gumbel": True}, "--use-fp64-gumbel"),
        ({"additional_config": {"samedraw_on_nan": "skip"}}, "samedraw_on_nan must be"),
        ({"additional_config": {"samedraw_onnan": "mask"}}, "unknown key 'samedraw_onnan'"),
        ({"additional_config": {"samedraw_vocab_shards": 0}}, "samedraw_vocab_shards must be"),
        ({"speculative_config": NGRAM | SYNTHETIC}, "rejection_sample_method='synthetic'"),
        pytest.param({"watermark_config": {"key": 1, "context_width": 65}}, "of 65", marks=only_v2),
    ],
)
def test_a_setting_that_cannot_be_served_stops_the_engine_by_name(tiny_model, options, name):
    arguments = vllm.EngineArgs(tiny_model, enforce_eager=True, worker_cls=WORKER, **options)
    with pytest.raises(ValueError, match=name):
        arguments.create_engine_config()


def test_a_model_that_draws_no_tokens_starts(tiny_model):
    with engines.start(tiny_model, runner="pooling", use_fp64_gumbel=True) as engine:
        params = vllm.PoolingParams(task="embed")
        assert engines.run(engine, {"a": ("Hi", params)})["a"].outputs.data.shape == (128,)


def test_a_subclass_of_the_worker_gets_the_checks_and_the_scheduler(tiny_model):
    with engines.start(tiny_model, worker_cls=f"{__name__}.OwnWorker") as engine:
        with pytest.raises(VLLMValidationError, match="typical_p"):
            complete(engine, extras={"typical_p": 7})
        failed = complete(engine, extras={"no_repeat_ngram_size": 1}, allowed_token_ids=[5])
    assert failed.finish_reason == "error"


@pytest.mark.parametrize("other", ["auto", "not.installed.Worker", "harness.recorder.Recorder"])
def test_the_worker_refuses_to_start_without_the_plugin(tiny_model, other):
    config = vllm.EngineArgs(
        tiny_model, enforce_eager=True, worker_cls=other
    ).create_engine_config()
    assert config.scheduler_config.scheduler_cls is None  # Other workers' engines are left alone.
    with pytest.raises(RuntimeError, match="needs samedraw's vLLM plugin"):
        Worker.load_model(SimpleNamespace(vllm_config=config))


def test_a_device_that_the_build_cannot_use_is_refused_before_the_weights_load(tiny_model):
    arguments = vllm.EngineArgs(tiny_model, enforce_eager=True, worker_cls=WORKER)
    worker = Worker.__new__(Worker)
    worker.vllm_config = arguments.create_engine_config()
    worker.model_runner = mock.Mock(device=torch.device("cuda:99"))
    with pytest.raises(DeviceUnavailableError, match="cuda:99"):
        worker.load_model()
    assert not worker.model_runner.load_model.called
