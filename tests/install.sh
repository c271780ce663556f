#!/usr/bin/env bash
# Installs the checkout with the given extras into ${VENV:-.venv}. TORCH=2.11.0 picks a torch release,
# and lifts the bounds of tests/constraints.txt.
# Editable, so that the compiled extension lies where the tests import the package from.
# Python compiles the modules that are imported, which takes minutes less than compiling them all.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
releases=--constraint=tests/constraints.txt
[ -z "${TORCH:-}" ] || releases=torch==$TORCH
"$venv/bin/python" -m pip install --quiet --no-compile --editable ".[$1]" "$releases"
