# This runs only on request, so that no pull request can run its code on the self-hosted machine through it.
name: Real GPUs

on:
  workflow_dispatch:
    inputs:
      minutes:
        description: After this many minutes, no more benchmarks or tests start
        type: number
        default: 30

permissions:
  contents: read

concurrency: gpu # a second run would spoil the timings

jobs:
  real-gpus:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
      - run: bash tests/install.sh test,dev
        env:
          DPFAST_BUILD_CUDA: "1"
      - run: .venv/bin/dpfast doctor
      - run: .venv/bin/python benchmarks/gpu.py --minutes "$MINUTES"
        env:
          MINUTES: ${{ inputs.minutes }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results
          path: benchmarks/results
