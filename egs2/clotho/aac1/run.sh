#!/usr/bin/env bash
# The paper's system on Clotho v2.1. --help lists the stages and options; db.sh names the corpora.
# shellcheck source=egs2/TEMPLATE/aac1/db.sh
. "$(dirname "$0")/db.sh"

exec "$(dirname "$0")/aac.sh" \
    --train_set clotho_development \
    --valid_set clotho_validation \
    --test_sets clotho_evaluation \
    --submission_set clotho_test \
    --pretrain_sets "${AUDIOCAPS:+audiocaps_train}" \
    --compare_with_paper true \
    --mixup_source published \
    --other_encoder_args "--encoder cnn14 --model_conf downsample_stride=1" \
    -- "$@"
