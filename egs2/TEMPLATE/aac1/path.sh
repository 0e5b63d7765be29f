# shellcheck shell=bash
# Chooses the Python: tools/venv, or else the active one if it has the package. With neither, installs.

MAIN_ROOT=$(realpath "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../../..")
if [[ -d $MAIN_ROOT/tools/venv ]] || ! (cd / && python3 -m espnet2_aac.bin.main --help) &>/dev/null; then
    "$MAIN_ROOT/tools/install.sh" --if-needed >&2
    export PATH=$MAIN_ROOT/tools/venv/bin:$PATH
fi
export PYTHONUTF8=1
# glibc would hand each large tensor's memory back to the system, which costs CPU training a third of its time.
export MALLOC_MMAP_THRESHOLD_=134217728 MALLOC_TRIM_THRESHOLD_=536870912
