# shellcheck shell=bash disable=SC2154
# Reads Kaldi-style options for aac.sh, without eval: no value is ever run.

die() {
    echo "Error: $*" >&2
    exit 1
}

# Print a path as an absolute one if it exists where the user typed it. Otherwise it is relative to the recipe.
from_caller() {
    if [[ -n $1 && $1 != /* && $1 != downloads && -e $caller/$1 ]]; then
        realpath -s -- "$caller/$1"
    else
        printf '%s\n' "$1"
    fi
}

# Set a variable for each option, the array `settings` to all of them as NAME=VALUE, and `help` if it is asked for.
# Any Python from 3.8 on can read them, so --help and a mistyped option do not wait for the installation.
parse_options() {  # [THE RECIPE'S OPTIONS --] THE USER'S OPTIONS
    local root=$template/../../.. python setting
    for python in "$root/tools/venv/bin/python3" python3 python3.12 python3.13 ""; do
        "$python" -S -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null && break
    done
    # shellcheck source=egs2/TEMPLATE/aac1/path.sh
    [[ -n $python ]] || . ./path.sh
    mapfile -d '' settings < <(
        PYTHONPATH=$root PYTHONUTF8=1 "${python:-python3}" -S -m espnet2_aac.recipe.options "$caller" "$@"
    )
    ((${#settings[@]})) || exit 1  # it has said why
    # shellcheck disable=SC2034
    help=
    for setting in "${settings[@]}"; do printf -v "${setting%%=*}" '%s' "${setting#*=}"; done
}
