"""The suites of benchmarks/cpu.py."""
