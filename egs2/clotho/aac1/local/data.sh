#!/usr/bin/env bash
# Stage 2: the data directories of Clotho and, if it is used, of AudioCaps.
set -euo pipefail

[[ $CLOTHO != downloads ]] || CLOTHO=${workdir:?}/downloads/clotho
python3 -m espnet2_aac.bin.prepare clotho "$CLOTHO" "$workdir/data"
if [[ ${pretrain_sets?} == *audiocaps_train* ]]; then
    python3 -m espnet2_aac.bin.prepare audiocaps "${AUDIOCAPS:?set it to your copy of AudioCaps}" "$workdir/data"
fi
