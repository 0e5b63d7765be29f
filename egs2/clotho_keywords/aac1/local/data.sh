#!/usr/bin/env bash
# Stage 2: embed each clip's keywords as its features. KEYWORD_ARGS=--shuffle gives the control.
[[ $CLOTHO != downloads ]] || CLOTHO=${workdir:?}/downloads/clotho_keywords
read -ra more <<<"${KEYWORD_ARGS-}"
exec python3 -m espnet2_aac.bin.prepare clotho_keywords "$CLOTHO" "$workdir/data" "${more[@]}"
