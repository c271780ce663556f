name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  virtual-gpus:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    env:
      CUDA_HOME: /usr/local/cuda-13.0
      PIP_NO_CACHE_DIR: "1"
      UV_NO_CACHE: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # benchmarks/overhead.py takes its baseline from an earlier commit
      - name: Make room for four CUDA builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift /opt/hostedtoolcache/CodeQL
      - name: Install nvcc
        working-directory: ${{ runner.temp }}
        run: |
          curl --fail --remote-name https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb
          sudo dpkg --install cuda-keyring_1.1-1_all.deb
          sudo apt-get update
          sudo apt-get install --yes cuda-nvcc-13-0 cuda-cudart-dev-13-0
          echo "$CUDA_HOME/bin" >> "$GITHUB_PATH"
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # tests/core.sh installs the other Pythons with it
        with:
          init-shell: none
      - run: bash .ci/run
