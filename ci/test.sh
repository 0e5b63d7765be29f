#!/usr/bin/env bash
# Runs the tests, installing what is missing. --all adds those marked slow; other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
tools/install.sh --if-needed
export PATH=$PWD/tools/venv/bin:$PATH

selection=(-m "not slow")
if [[ ${1:-} == --all ]]; then selection=() && shift; fi
# Most of the time goes to imports, which use one core. A file's tests stay together, to share its fixtures.
OMP_NUM_THREADS=1 exec pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "${selection[@]}" "$@"
