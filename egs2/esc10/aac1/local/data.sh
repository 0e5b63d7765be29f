#!/usr/bin/env bash
# Stage 2: arrange the recordings into scenes, and caption them by rule.
[[ $ESC10 != downloads ]] || ESC10=${workdir:?}/downloads/esc10
exec python3 -m espnet2_aac.bin.prepare esc10 "$ESC10" "$workdir/data"
