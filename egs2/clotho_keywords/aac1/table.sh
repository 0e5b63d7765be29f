#!/usr/bin/env bash
# The README's table. Two runs of one thread go side by side, and a second call resumes.
set -euo pipefail
if (($# < 1)) || [[ $1 == -* ]]; then
    echo "Usage: $0 WORKDIR [METRIC]...   (by default cider_d and spider)" >&2
    exit 1
fi
work=$(realpath -m "$1") here=$(dirname "$(realpath "$0")")
shift
(($#)) || set -- cider_d spider
metrics=("$@")
# shellcheck source=egs2/TEMPLATE/aac1/path.sh
. "$here/path.sh"
# shellcheck source=egs2/TEMPLATE/aac1/utils/signals.sh
. "$here/../../TEMPLATE/aac1/utils/signals.sh"

run() {  # OPTION...
    "$here/run.sh" --workdir "$work" --nj 1 --num_threads 1 --metrics "${metrics[*]}" "$@"
}

beam=(--inference_config conf/decode_beam.yaml --inference_tag beam)

full() {  # SEED
    local own=(--tag "seed$1" --aac_args "--seed $1") lists=$work/exp/seed$1/decode alone
    run "${own[@]}"
    run "${own[@]}" --stage 10 "${beam[@]}"
    for alone in decoder encoder; do  # the same samples, ranked by one score
        mkdir -p "$lists/$alone" && cp -rpn "$lists/decode/." "$lists/$alone"
        run "${own[@]}" --stage 10 --inference_tag "$alone" --inference_args "--rerank_conf decoder=0 encoder=0 $alone=1"
    done
}

averaged() {  # SEED
    run --tag "seed$1" --aac_args "--seed $1" --stage 10 "${beam[@]}" \
        --inference_aac_model valid.acc.ave.pth --inference_tag averaged
}

without_infonce() {  # SEED
    run --tag "plain$1" --aac_args "--seed $1 --embedder none" "${beam[@]}"
}

ensemble() {
    run --tag ensemble --ensemble_tags "seed0 seed1 seed2" --stage 10
}

control() {  # a trained model, given other clips' keywords
    KEYWORD_ARGS=--shuffle run --workdir "$work/shuffled" --tag shuffled --inference_aac_model "$work/exp/seed0" "${beam[@]}"
}

two_at_a_time() {  # "FUNCTION ARGUMENT"...
    local job running=0 failed=0
    for job in "$@"; do
        if ((++running > 2)); then wait -n || failed=1; fi
        $job &
    done
    for ((running = running < 2 ? running : 2; running > 0; running--)); do wait -n || failed=1; done
    return $failed
}

table() {
    two_at_a_time "full "{0,1,2} "without_infonce "{0,1,2} >&2
    two_at_a_time ensemble control "averaged "{0,1,2} >&2
    python3 -m espnet2_aac.bin.main compare "$work"/exp/{seed{0,1,2},plain{0,1,2},ensemble} "$work/shuffled" \
        --set keywords_evaluation --metrics "${metrics[@]}" \
        --name 'seed*/beam' 'Beam search' --name 'seed*/decoder' 'Decoder score alone' \
        --name 'seed*/encoder' 'Encoder score alone' --name 'seed*/decode' 'Hybrid' \
        --name 'plain*/beam' 'No InfoNCE, beam search' --name 'seed*/averaged' 'Averaged epochs, beam search' \
        --name 'ensemble/decode' 'Ensemble, hybrid' \
        --name "$work/shuffled" 'Shuffled keywords, beam search'
}

stoppable table
