#!/usr/bin/env bash
# The stages of audio captioning, for every corpus. A recipe links to this file and calls it from run.sh.
# shellcheck source-path=SCRIPTDIR
set -euo pipefail
caller=$PWD
template=$(dirname "$(realpath "$0")")
cd "$(dirname "$0")"

titles=(
    [1]="Download corpora and models; check what later stages need"
    [2]="Prepare data directories"
    [3]="Format audio"
    [4]="Dump encoder features"
    [5]="Embed captions"
    [6]="Get mix-up captions"
    [7]="Mix audio; dump its features and embeddings"
    [8]="Pre-train"
    [9]="Fine-tune"
    [10]="Decode"
    [11]="Rerank"
    [12]="Score"
    [13]="Pack the model"
    [14]="Build a DCASE submission"
)

stage1() {
    local corpora="" gpu_failure="" gpus=$((ngpu > inference_gpus ? ngpu : inference_gpus))
    if [[ -x local/download.sh ]]; then corpora=$(local/download.sh --survey); fi
    if ((gpus > 0)) && gpu_failure=$(launch "$cuda_cmd" "$gpus" 1 "$exp/log/check_gpu.log" check_gpu "$gpus" 2>&1); then
        gpu_failure=
    fi
    aac check_setup "$plan" --corpora="$corpora" --gpu-failure="$gpu_failure"
    if [[ -x local/download.sh ]]; then local/download.sh; fi
}

stage2() {
    local/data.sh
}

stage3() {
    parallel "$train_cmd" 0 "$nj" format_audio
}

stage4() {
    single "$dump_cmd" "$dump_gpus" check_model
    parallel "$dump_cmd" "$dump_gpus" "$dump_nj" dump_features
}

stage5() {
    single "$dump_cmd" "$dump_gpus" embed_captions
}

stage6() {
    if [[ $mixup_source == published ]]; then
        single "$dump_cmd" "$dump_gpus" mixups
    else
        aac step mixups "$plan"  # here, since a compute node may not reach an LLM
    fi
}

stage7() {
    parallel "$train_cmd" 0 "$nj" mix_audio
    parallel "$dump_cmd" "$dump_gpus" "$dump_nj" dump_mixup_features
    single "$dump_cmd" "$dump_gpus" embed_mixup_captions
}

stage8() {
    train pretrain
}

stage9() {
    train finetune
}

stage10() {  # [SET]
    single "$train_cmd" 0 import_model
    parallel "$train_cmd" 0 "$nj" format_for_decoding "$@"
    parallel "$inference_cmd" "$inference_gpus" "$inference_nj" decode "$@"
}

stage11() {  # [SET]
    single "$inference_cmd" "$inference_gpus" rerank "$@"
}

stage12() {
    if [[ $variant == table ]]; then
        single "$inference_cmd" "$inference_gpus" ablation
        cat "$exp/ABLATION.md"
    else
        single "$decode_cmd" 0 score
        aac results "$plan"
    fi
}

stage13() {
    single "$train_cmd" 0 pack
    echo "$exp/model.zip"
}

stage14() {
    local tags system
    read -ra tags <<<"$submission_tags"
    ((${#tags[@]})) || tags=("${exp##*/}")
    aac submit --check "$plan" "${tags[@]}"
    for system in "${tags[@]}"; do
        plan=$workdir/exp/$system/experiment.json exp=$workdir/exp/$system stage10 "$submission_set"
        plan=$workdir/exp/$system/experiment.json exp=$workdir/exp/$system stage11 "$submission_set"
    done
    aac submit "$plan" "${tags[@]}"
}

usage() {
    printf 'Usage: ./run.sh [--config FILE] [--OPTION VALUE]...\n\nStages\n'
    for number in "${!titles[@]}"; do printf '  %2d  %s\n' "$number" "${titles[number]}"; done
    while IFS= read -r line; do
        if [[ $line =~ ^##\ (.*) ]]; then
            printf '\n%s\n' "${BASH_REMATCH[1]}"
        elif [[ $line =~ ^([a-z_]+)=[^#]*#\ (.*) ]]; then
            local name=${BASH_REMATCH[1]}
            printf '  --%-20s %s%s\n' "$name" "${BASH_REMATCH[2]}" "${!name:+ [${!name}]}"
        fi
    done <"$template/options.sh"
}

. "$template/options.sh"
. "$template/utils/parse_options.sh"
. "$template/utils/steps.sh"
parse_options "$@"
((1 <= stage && stage <= 14 && stop_stage <= 14)) || die "the stages are numbered from 1 to 14"
((stage <= stop_stage)) || die "--stage $stage is after --stop-stage $stop_stage; raise that too"
. ./path.sh
. ./cmd.sh
. ./db.sh

cores=$(nproc)
cores=$((cores < 8 ? cores : 8))
if ((ngpu > 0)); then
    dump_gpus=1 dump_cmd=$cuda_cmd dump_nj=${nj:-$ngpu}
else
    dump_gpus=0 dump_cmd=$train_cmd dump_nj=${nj:-$cores}
fi
: "${num_threads:=$cores}" "${nj:=$cores}"
if [[ $gpu_inference == true || (-z $gpu_inference && $ngpu -gt 0) ]]; then
    inference_gpus=1 inference_cmd=$cuda_cmd inference_nj=${inference_nj:-1}
else
    inference_gpus=0 inference_cmd=$decode_cmd inference_nj=${inference_nj:-$nj}
fi

lock_workdir
workdir=$(realpath "$workdir")
for name in CLOTHO AUDIOCAPS CLOTHO_MIXUPS ESC10 BEATS; do export "$name=$(from_caller "${!name}")"; done
export workdir pretrain_sets  # for the scripts in local/
export AAC_WORKDIR=$workdir   # names our Slurm jobs

settings=("mixup_file=$CLOTHO_MIXUPS" "beats=$BEATS")
for name in "${option_names[@]}"; do settings+=("$name=${!name}"); done
plan=$(aac configure "${settings[@]}")
exp=$(dirname "$plan")

for ((number = stage; number <= stop_stage; number++)); do
    echo "Stage $number: ${titles[number]}" >&2
    "stage$number"
done
