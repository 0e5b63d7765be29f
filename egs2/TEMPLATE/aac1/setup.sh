#!/usr/bin/env bash
# Start a new recipe: egs2/TEMPLATE/aac1/setup.sh egs2/my_corpus/aac1
set -euo pipefail
if (($# != 1)) || [[ $1 == -* || -e $1/run.sh ]]; then
    echo "Usage: $0 FOLDER   (one that holds no recipe yet)" >&2
    exit 1
fi
template=$(dirname "$(realpath "$0")")
mkdir -p "$1/conf" "$1/local"
ln -sr "$template"/{aac,ablation,path,cmd,db}.sh "$1"
ln -sr "$template"/conf/{slurm.conf,decode_beam.yaml} "$1/conf"
cp "$template"/../../clotho/aac1/conf/{cpu.conf,{train,finetune,decode}{,_cpu}.yaml} "$1/conf"
cp "$template/starter/run.sh" "$1"
cp "$template/starter/data.sh" "$1/local"
echo "Now name your tables and audio in $1/local/data.sh, and run $1/run.sh"
