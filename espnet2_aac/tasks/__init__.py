"""Offers training as an ESPnet task, `AACTask`, with the options of the command `aac_train`."""
