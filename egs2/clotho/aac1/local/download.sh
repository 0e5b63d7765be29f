#!/usr/bin/env bash
# Stage 1: fetch the corpora, or with --survey only say what is missing.
set -euo pipefail

python3 -m espnet2_aac.bin.download "$@" clotho "$CLOTHO" "${workdir:?}/downloads"
if [[ ${pretrain_sets?} == *audiocaps_train* ]]; then
    python3 -m espnet2_aac.bin.download "$@" audiocaps "$AUDIOCAPS" "$workdir/downloads"
fi
if [[ $pretrain_sets == *wavcaps_* ]]; then  # the Freesound ids to leave out are in DCASE's list and Clotho's metadata
    python3 -m espnet2_aac.bin.download "$@" wavcaps "$WAVCAPS" "$workdir/downloads"
    python3 -m espnet2_aac.bin.download "$@" clotho_keywords "$CLOTHO" "$workdir/downloads"
fi
