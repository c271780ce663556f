#!/usr/bin/env bash
# Installs dpfast and runs its tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
bash tests/install.sh test,dev
exec "${VENV:-.venv}/bin/python" -m pytest -q -n 2 --dist loadgroup "$@"
