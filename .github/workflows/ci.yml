name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  schedule:
    - cron: "0 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  hosted:
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        command:
          - .ci/run
          - ci/preset gcc
          - ci/preset clang
          - ci/preset asan
          - ci/preset tsan
          - ci/preset arm64
          - ci/preset lanes16
          - ci/install wheel
          - ci/install git
          - ci/install sdist
          - ci/models
          - ci/fuzz
          - ci/soak
          - ci/sglang
          - ci/vllm
          - ci/check
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # ci/install clones the checkout
      - uses: actions/setup-python@v5
        with:
          # The last one is the default.
          python-version: |
            3.10
            3.13
            3.11
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.command == 'ci/install wheel' || matrix.command == 'ci/check'
      - run: ${{ matrix.command }}

  wheels:
    name: ci/wheel on ${{ matrix.runner }}
    if: github.ref_type == 'tag'
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: ci/wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: dist/*.whl

  # The record is for Debian 12's compiler, so .ci/run skips this on Ubuntu.
  instructions:
    name: ci/instructions.py
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: ci/packages g++ make git python3-dev python3-venv libgtest-dev libgmock-dev
      - run: make build
      - run: .venv/bin/python ci/instructions.py build/dev

  cuda:
    name: ci/preset cuda
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: ci/preset cuda

  gpu:
    name: ci/gpu on ${{ matrix.gpus }}
    # Never for a pull request, whose code anyone can write.
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: [self-hosted, linux, "${{ matrix.gpus }}"]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        gpus: [gpu-1, gpu-2, gpu-8]
    steps:
      - uses: actions/checkout@v4
      - run: ci/gpu
