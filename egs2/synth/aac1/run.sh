#!/usr/bin/env bash
# Every stage on sounds that are rendered on the spot. Needs no corpus, GPU or key.
exec "$(dirname "$0")/aac.sh" \
    --ngpu 0 \
    --train_set synth_train \
    --valid_set synth_valid \
    --test_sets synth_test \
    --mixup_source rule \
    --mixup_count 160 \
    --metrics "bleu rouge_l cider_d vocab" \
    --other_encoder_args "--encoder cnn14 --encoder_conf checkpoint=none channels=4 --model_conf downsample_stride=1 downsample_kernel=1" \
    -- "$@"
