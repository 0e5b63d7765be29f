#!/usr/bin/env bash
# Scenes of real recordings from ESC-10, which a CPU can learn from. db.sh names the corpus.
exec "$(dirname "$0")/aac.sh" \
    --ngpu 0 \
    --train_set esc10_train \
    --valid_set esc10_valid \
    --test_sets esc10_test \
    --mixup_source rule \
    --mixup_count 800 \
    --other_encoder_args "--encoder_conf model=openai/whisper-tiny layer=3" \
    -- "$@"
