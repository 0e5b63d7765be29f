#!/usr/bin/env bash
# The paper's Table 2 for this recipe: four models, ten rows. Takes the options of run.sh, and resumes.
set -euo pipefail
options=("$@")
# shellcheck source=egs2/TEMPLATE/aac1/utils/signals.sh
. "$(dirname "$(realpath "$0")")/utils/signals.sh"

run() {  # VARIANT FIRST_STAGE LAST_STAGE
    "$(dirname "$0")/run.sh" "${options[@]}" --variant "$1" --stage "$2" --stop-stage "$3"
}

declare -A methods=([full]="sample beam" [no_mixup]="sample beam" [no_embedding]=beam [other_encoder]="sample beam")

ablate() {
    run full:sample 1 2
    models=(full)
    for model in no_mixup no_embedding other_encoder; do
        echo "Checking the model $model" >&2
        if problems=$(run "$model:${methods[$model]%% *}" 1 1 2>&1); then
            models+=("$model")
        else
            printf 'Warning: the rows of %s cannot run, and will be marked so in the table.\n%s\n' "$model" "$problems" >&2
        fi
    done

    for model in "${models[@]}"; do
        for method in ${methods[$model]}; do
            echo "== $model, $method" >&2
            run "$model:$method" 3 10
        done
    done
    run table 12 12
}

stoppable ablate
