#!/usr/bin/env bash
# Stage 2: render the sounds and their captions. SYNTH_SCALE=0.1 makes a tenth as many.
exec python3 -m espnet2_aac.bin.prepare synth --scale "${SYNTH_SCALE:-1}" "${workdir:?}/data"
