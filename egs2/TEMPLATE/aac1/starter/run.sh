#!/usr/bin/env bash
exec "$(dirname "$0")/aac.sh" \
    --train_set train \
    --valid_set valid \
    --test_sets test \
    --mixup_source rule \
    --mixup_count 1000 \
    -- "$@"
