#!/usr/bin/env bash
# Style, types, the order of imports between packages, and the shell scripts.
set -euo pipefail
cd "$(dirname "$0")/.."
tools/install.sh --if-needed
export PATH=$PWD/tools/venv/bin:$PATH

ruff check .
ruff format --check .
mypy
lint-imports
find .ci ci egs2 tools -path tools/venv -prune -o -path tools/python -prune -o \
    -type f \( -name '*.sh' -o -path .ci/run \) -print0 | xargs -0 shellcheck --external-sources
