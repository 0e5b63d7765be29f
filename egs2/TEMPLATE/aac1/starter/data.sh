#!/usr/bin/env bash
# Stage 2: write a data directory for each set that run.sh names.
set -euo pipefail
corpus=${CORPUS:?set it to the absolute path of a folder with train.csv, valid.csv, test.csv and audio/}

for name in train valid test; do
    espnet2-aac prepare table "$corpus/$name.csv" "$corpus/audio" "${workdir:?}/data/$name"
done
