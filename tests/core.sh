#!/usr/bin/env bash
# Runs the core of the suite on another torch or Python, which it installs into .venv-NAME with micromamba and uv.
#   bash tests/core.sh oldest|newest|free [--install-only | pytest's arguments]
set -euo pipefail
cd "$(dirname "$0")/.."
# The long run and the property tests are about memory and threads, so only free-threaded Python has them.
threads=(
  tests/lanes/test_lanes.py::test_two_thousand_steps_stay_flat tests/weights/test_weights.py::TestStaleness
  tests/end_to_end/test_programs.py tests/sharded/test_programs.py tests/links/test_schedules.py
)
more=()
case ${1:-} in
  oldest) python=python=3.10 torch='torch==2.8.*' ;;
  newest) python=python-gil=3.14 torch=torch ;;
  free) python=python-freethreading=3.14 torch=torch more=("${threads[@]}") ;;
  *) echo "usage: bash tests/core.sh oldest|newest|free" >&2 && exit 2 ;;
esac
venv=$PWD/.venv-$1
shift

if [ ! -e "$venv/installed" ]; then
  command -v micromamba >/dev/null || { echo "This needs micromamba on PATH, to install Python." >&2 && exit 1; }
  [ -x "$venv/bin/python" ] || micromamba create --quiet --yes --prefix "$venv" --channel conda-forge "$python" pip
  "$venv/bin/python" -m pip install --quiet uv
  grep -E '^(hypothesis|pytest)' tests/constraints.txt >"$venv/constraints.txt" || true
  "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --constraints "$venv/constraints.txt" \
    --requirements pyproject.toml --group core "$torch"
  touch "$venv/installed"
fi
export PYTHONPATH=$PWD
unset PYTHONDONTWRITEBYTECODE  # uv compiles nothing, so each process would compile torch anew
if [ "${1:-}" = --install-only ]; then
  exec "$venv/bin/python" -c 'import tests.machine'  # compiles the virtual GPUs
fi
"$venv/bin/python" -c 'import sys, torch; print("torch", torch.__version__, "on Python", sys.version)'
exec "$venv/bin/python" -m pytest -q -n 2 --dist loadgroup @tests/core.txt "${more[@]}" "$@"
