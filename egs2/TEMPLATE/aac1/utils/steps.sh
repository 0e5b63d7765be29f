# shellcheck shell=bash disable=SC2154
# How aac.sh runs a step: ask whether anything is left, and if so start jobs through cmd.sh.

aac() {
    python3 -m "espnet2_aac.bin.$1" "${@:2}"
}

launch() {  # CMD GPUS THREADS [JOB=1:N] LOG MODULE ARGUMENT...
    local launcher array=() threads=$3 gpus=$2
    read -ra launcher <<<"$1"
    shift 3
    if [[ $1 == JOB=* ]]; then array=("$1") && shift; fi
    OMP_NUM_THREADS=$threads MKL_NUM_THREADS=$threads "${launcher[@]}" --gpu "$gpus" --num-threads "$threads" \
        "${array[@]}" "$1" python3 -m "espnet2_aac.bin.$2" "${@:3}"
}

# One job with every thread.
single() {  # CMD GPUS STEP [SET...]
    local left
    left=$(aac step "$3" "$plan" "${@:4}" --pending)
    ((left > 0)) || return 0
    echo "  ${3//_/ }" >&2
    launch "$1" "$2" "$num_threads" "$exp/log/$3.log" step "$3" "$plan" "${@:4}" --gpu "$2"
}

# Jobs of one thread each, so that their number cannot change a result by a single bit.
parallel() {  # CMD GPUS JOBS STEP [SET...]
    local left
    left=$(aac step "$4" "$plan" "${@:5}" --pending)
    ((left > 0)) || return 0
    local jobs=$((left < $3 ? left : $3))
    echo "  ${4//_/ }" >&2
    launch "$1" "$2" 1 "JOB=1:$jobs" "$exp/log/$4.JOB.log" \
        step "$4" "$plan" "${@:5}" --gpu "$2" --job JOB --jobs "$jobs"
    left=$(aac step "$4" "$plan" "${@:5}" --pending)  # this also merges what the jobs wrote
    ((left == 0)) || die "$4 left work undone; see $exp/log/$4.*.log"
}

train() {  # pretrain|finetune
    local left
    left=$(aac step "$1" "$plan" --pending)
    ((left > 0)) || return 0
    echo "  $1 (log: $exp/$1/train.log)" >&2
    launch "$cuda_cmd" "$ngpu" "$num_threads" "$exp/$1/train.log" \
        aac_train --config "$exp/$1/train.yaml" --ngpu "$ngpu"
}

# Held until the last process of this run ends, however it ends.
lock_workdir() {
    mkdir -p "$workdir" || die "$workdir: cannot be created"
    exec 9>>"$workdir/.lock"
    if ! flock --nonblock 9; then
        echo "Another run is using $workdir; waiting for it to end." >&2
        flock 9
    fi
}
