#!/usr/bin/env bash
# The paper's Table 2 for this recipe: four models, ten rows. Takes the options of run.sh, and resumes.
set -euo pipefail
options=("$@")
# shellcheck source=egs2/TEMPLATE/aac1/utils/signals.sh
. "$(dirname "$(realpath "$0")")/utils/signals.sh"

run() {  # VARIANT FIRST_STAGE LAST_STAGE
    "$(dirname "$0")/run.sh" "${options[@]}" --variant "$1" --stage "$2" --stop-stage "$3"
}

declare -A decodings=(
    [full]="hybrid decoder encoder consensus beam"
    [no_mixup]="hybrid beam"
    [no_embedding]=beam
    [other_encoder]="hybrid beam"
)

ablate() {
    run full:hybrid 1 2
    models=(full)
    for model in no_mixup no_embedding other_encoder; do
        echo "Checking the model $model" >&2
        if problems=$(run "$model:${decodings[$model]%% *}" 1 1 2>&1); then
            models+=("$model")
        else
            printf 'Warning: the rows of %s cannot run, and will be marked so in the table.\n%s\n' "$model" "$problems" >&2
        fi
    done

    for model in "${models[@]}"; do
        for decoding in ${decodings[$model]}; do
            echo "== $model, $decoding" >&2
            run "$model:$decoding" 3 12 >/dev/null
        done
    done
    run table 12 12
}

stoppable ablate
