"""Has moved to `pairs`."""

from espnet2_aac.mixup.pairs import mix_waves as mix_waves
