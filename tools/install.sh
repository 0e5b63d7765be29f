#!/usr/bin/env bash
# Makes tools/venv from the pinned requirements, and installs what the metrics need. Needs no root.
#   --if-needed   do nothing if the environment is up to date
#   --torch NAME  another build of PyTorch, such as cu126 or cpu, from now on; `default` goes back
#   PYTHON=...    the interpreter to use (3.12 or 3.13); by default one is looked for
set -euo pipefail
tools=$(dirname "$(realpath "$0")")
venv=$tools/venv

usage() {
    sed -n 's/^# //p' "$0" | head -n 4 >&2
    exit 1
}

# Kept outside the environment, so that it outlasts one.
last_build=$(cat "$tools/.torch" 2>/dev/null || echo default)
build=$last_build if_needed=false
while (($#)); do
    case $1 in
        --if-needed) if_needed=true ;;
        --torch) if [[ ${2:-} =~ ^[a-z][a-z0-9.]*$ ]]; then build=$2 && shift; else usage; fi ;;
        *) usage ;;
    esac
    shift
done

# An environment holds absolute paths, so a moved checkout needs a new one.
wanted="$(cat "$tools/requirements.txt" "$tools/../setup.py" | sha256sum)${build#default} $venv"
is_current() {
    [[ -x $venv/bin/python3 && -f $venv/.installed && $(<"$venv/.installed") == "$wanted" ]]
}
if $if_needed && is_current; then exit 0; fi
owner=$(sed 's|^[^/]*||' "$venv/.installed" 2>/dev/null || true)
if [[ $owner != "$venv" && $owner -ef $venv && -L $venv ]]; then
    echo "Error: $venv is a link to $owner, which another checkout uses. Remove the link to install one here." >&2
    exit 1
fi
exec 8>"$tools/.install.lock"
flock 8

# Each one is run, since a pyenv shim can be on the PATH and still fail.
is_suitable() {
    [[ $("$1" --version 2>/dev/null) =~ ^Python\ 3\.1[23]\. ]] && "$1" -m ensurepip --version &>/dev/null
}

find_python() {
    local candidate conda
    if [[ -n ${PYTHON:-} ]]; then
        is_suitable "$PYTHON" && echo "$PYTHON" && return
        echo "Error: PYTHON=$PYTHON is not a Python 3.12 or 3.13 with the venv module" >&2
        return 1
    fi
    for candidate in python3.12 python3.13 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[23]*/bin/python3 \
        "$tools/python/bin/python3"; do
        is_suitable "$candidate" && echo "$candidate" && return
    done
    for conda in micromamba mamba conda; do
        command -v "$conda" >/dev/null &&
            "$conda" create -q -y -p "$tools/python" --override-channels -c conda-forge python=3.12 >&2 &&
            echo "$tools/python/bin/python3" && return
    done
    command -v uv >/dev/null && uv python install 3.12 >&2 && uv python find 3.12 && return
    echo "Error: no Python 3.12 or 3.13 was found. Install one (or conda, or uv), or name it in PYTHON" >&2
    return 1
}

# The pins of CUDA's libraries are the default build's. Any other build chooses its own.
cuda_packages='nvidia-.*|cuda-.*|triton'
pins() {
    if [[ $build == default ]]; then cat; else grep -Ev "^($cuda_packages)=="; fi <"$tools/requirements.txt"
}

install_packages() {  # [OPTION OF UV]...
    if [[ $build != default ]]; then set -- --torch-backend "$build" "$@"; fi
    pins | "$venv/bin/uv" pip install --quiet --python "$venv" "$@" --requirements - --editable "$tools/..[demo]"
}

# To uv any build satisfies the pin of torch, and the libraries of two CUDA versions overwrite each other's files.
remove_last_build() {
    local names
    mapfile -t names < <("$venv/bin/uv" pip freeze --quiet --python "$venv" | sed 's/==.*//' |
        grep -Ex "$cuda_packages|torch|torchaudio")
    if ((${#names[@]})); then "$venv/bin/uv" pip uninstall --quiet --python "$venv" "${names[@]}"; fi
}

if ! is_current; then
    python=$(find_python)
    echo "Installing into $venv with $("$python" --version) and the $build build of PyTorch." \
        "This takes a few minutes and up to 8 GB."
    [[ -f $venv/.installed && $(<"$venv/.installed") == *" $venv" && -x $venv/bin/python3 ]] ||
        "$python" -m venv --clear "$venv"
    "$venv/bin/python3" -m pip install --quiet --disable-pip-version-check "$(grep '^uv==' "$tools/requirements.txt")"
    # uv does not read pip's settings, so a site's own index is handed on.
    index=${PIP_INDEX_URL:-$("$venv/bin/python3" -m pip config get global.index-url 2>/dev/null || true)}
    if [[ -n $index ]]; then export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}; fi
    if [[ $build != "$last_build" ]]; then
        # Nothing is removed until the new build is known to be there.
        install_packages --dry-run --reinstall-package torch --reinstall-package torchaudio
        echo "unfinished $venv" >"$venv/.installed"
        remove_last_build
        echo "$build" >"$tools/.torch"
    fi
    install_packages --compile-bytecode # without bytecode, every stage would spend seconds compiling its imports
fi

"$venv/bin/espnet2-aac" install-metrics --no-fense ||
    echo "Warning: the toolkit works without those. 'espnet2-aac install-metrics' tries again." >&2
echo "$wanted" >"$venv/.installed"
