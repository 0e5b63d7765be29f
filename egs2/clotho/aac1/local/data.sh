#!/usr/bin/env bash
# Stage 2: the data directories of Clotho and of each other corpus that is pre-trained on.
set -euo pipefail

metadata=$CLOTHO
[[ $CLOTHO != downloads ]] || CLOTHO=${workdir:?}/downloads/clotho metadata=$workdir/downloads/clotho_keywords
python3 -m espnet2_aac.bin.prepare clotho "$CLOTHO" "$workdir/data"
if [[ ${pretrain_sets?} == *audiocaps_train* ]]; then
    python3 -m espnet2_aac.bin.prepare audiocaps "${AUDIOCAPS:?set it to your copy of AudioCaps}" "$workdir/data"
fi
if [[ $pretrain_sets == *wavcaps_* ]]; then
    held_out=()
    for name in clotho_metadata_{validation,evaluation}.csv; do
        found=$(find -L "$metadata" -maxdepth 3 -name "$name" -print -quit)
        held_out+=("${found:-$metadata/$name}")
    done
    python3 -m espnet2_aac.bin.prepare wavcaps "${WAVCAPS:?set it to your copy of WavCaps}" "$workdir/data" \
        --held-out "${held_out[@]}"
fi
if [[ " $pretrain_sets " == *" macs "* ]]; then
    python3 -m espnet2_aac.bin.prepare macs "${MACS:?set it to your copy of MACS}" "$workdir/data"
fi
