#!/usr/bin/env bash
# Stage 1: fetch ESC-10, or with --survey only say what is missing.
exec python3 -m espnet2_aac.bin.download "$@" esc10 "$ESC10" "${workdir:?}/downloads"
