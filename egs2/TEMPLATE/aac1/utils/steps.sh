# shellcheck shell=bash disable=SC2154
# How aac.sh runs a step. The command `step` locks what is stale, and starts jobs for it through cmd.sh.

aac() {  # SUBCOMMAND ARGUMENT...
    python3 -m espnet2_aac.bin.recipe "$@"
}

# Run a step in this process, unless it is known to be up to date.
here() {  # STEP [SET...] [OPTION...]
    [[ " $skippable " == *" $1 "* ]] || aac step "$1" "$plan" "${@:2}"
}

# Run a step as one job that has every thread.
single() {  # CMD GPUS STEP [SET...]
    here "${@:3}" --cmd "$1" --gpu "$2" --threads "$num_threads"
}

# Run a step as jobs of one thread each, so that their number cannot change a result by a single bit.
parallel() {  # CMD GPUS JOBS STEP [SET...]
    here "${@:4}" --cmd "$1" --gpu "$2" --jobs "$3"
}

# Print how many GPU jobs to start. A scheduler gives each job its own GPU; on one machine, more jobs than GPUs
# would only fill their memory.
gpu_jobs() {  # WANTED
    local gpus=$((ngpu > 0 ? ngpu : 1))
    if [[ $cuda_cmd =~ (espnet2_aac\.bin\.launch|run\.pl) && $cuda_cmd != *--slurm* ]] && (($1 > gpus)); then
        echo "$gpus"
    else
        echo "$1"
    fi
}

# Run one of the recipe's local/ scripts, whose outputs are unknown here, in one run at a time.
with_lock() {  # NAME COMMAND...
    {
        if ! flock --nonblock 9; then
            echo "Another run is making $1 in $workdir; waiting for it." >&2
            flock 9
        fi
        "${@:2}"
    } 9>>"$workdir/.$1.lock"
}
