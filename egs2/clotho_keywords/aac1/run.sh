#!/usr/bin/env bash
# Clotho's real captions from each clip's Freesound keywords. It does not listen. db.sh names the tables.
exec "$(dirname "$0")/aac.sh" \
    --ngpu 0 \
    --train_set keywords_development \
    --valid_set keywords_validation \
    --test_sets keywords_evaluation \
    --mixup_source none \
    -- "$@"
