# shellcheck shell=bash
# Chooses the Python: tools/venv, or else the active one if it has the package. With neither, installs.

MAIN_ROOT=$(realpath "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../../..")
if [[ -d $MAIN_ROOT/tools/venv ]] || ! (cd / && python3 -m espnet2_aac.bin.main --help) &>/dev/null; then
    "$MAIN_ROOT/tools/install.sh" --if-needed >&2
    export PATH=$MAIN_ROOT/tools/venv/bin:$PATH
fi
export PYTHONUTF8=1
