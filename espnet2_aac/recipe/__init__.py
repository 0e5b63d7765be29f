"""The steps of `aac.sh`: each says whether it has work left, and does it."""
