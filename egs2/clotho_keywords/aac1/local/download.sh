#!/usr/bin/env bash
# Stage 1: fetch Clotho's six tables, or with --survey only say what is missing.
exec python3 -m espnet2_aac.bin.download "$@" clotho_keywords "$CLOTHO" "${workdir:?}/downloads"
