#!/usr/bin/env bash
# Installs dpfast and trains a model under it and under nn.DataParallel. Arguments go to compare.py.
set -euo pipefail
cd "$(dirname "$0")/.."
bash tests/install.sh bench
exec "${VENV:-.venv}/bin/python" benchmarks/compare.py "$@"
