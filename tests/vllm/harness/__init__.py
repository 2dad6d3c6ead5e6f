"""Runs vLLM on a machine with no GPU and no use of the network.

SAMEDRAW_TEST_RUNNER picks the model runner: v1, or v2 under Triton's interpreter.
"""

import os

RUNNER = os.getenv("SAMEDRAW_TEST_RUNNER", "v1")
WORKER = "samedraw.vllm.Worker"

os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    TORCHDYNAMO_DISABLE="1",
)
if RUNNER == "v2":
    # With an empty list of devices vLLM keeps Triton, though no driver is active.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
