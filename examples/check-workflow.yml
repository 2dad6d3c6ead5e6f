# A GitHub workflow: record a run on each GPU machine, then compare them on a machine with none.
# It expects vLLM on those machines, and samedraw's source in the folder samedraw of your repository.
name: Sampling

on:
  workflow_dispatch:
  schedule:
    - cron: "0 4 * * *"

permissions:
  contents: read

env:
  MODEL: HuggingFaceTB/SmolLM2-135M-Instruct

jobs:
  record:
    runs-on: [self-hosted, linux, "${{ matrix.machine }}"]
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { machine: gpu-1, flags: "" }
          - { machine: gpu-2, flags: --data-parallel-size 2 }
          - { machine: gpu-8, flags: --data-parallel-size 8 }
    steps:
      - uses: actions/checkout@v4
      - run: pip install './samedraw[check]'
      - name: Start the server, and check it
        run: |
          vllm serve "$MODEL" --host 127.0.0.1 --worker-cls samedraw.vllm.Worker ${{ matrix.flags }} &
          trap 'kill $!' EXIT
          curl --silent --fail --retry 180 --retry-delay 5 --retry-all-errors http://127.0.0.1:8000/health
          samedraw check http://127.0.0.1:8000 --save ${{ matrix.machine }}.jsonl
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: run-${{ matrix.machine }}
          path: ${{ matrix.machine }}.jsonl

  compare:
    needs: record
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        machine: [gpu-2, gpu-8]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install './samedraw[check]'
      - uses: actions/download-artifact@v4
        with:
          pattern: run-*
          merge-multiple: true
      - run: >-
          samedraw check ${{ matrix.machine }}.jsonl --against gpu-1.jsonl
          --junit report.xml --html report.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report-${{ matrix.machine }}
          path: report.*
