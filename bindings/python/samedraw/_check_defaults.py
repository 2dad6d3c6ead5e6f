"""The defaults of `check.run`, apart from it so that the command's help need not load torch."""

DRIFT = 0.4
CONCURRENCY = 32
TIMEOUT = 300.0
ENGINES = ("vllm", "sglang", "llama.cpp")
