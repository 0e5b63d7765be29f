"""fp32 that is fp32 on a GPU too."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class _Tf32:
    """The switches are the whole process's, so the first thread in turns them off and the last out restores them."""

    lock = threading.Lock()
    switches: Any = tuple(getattr(torch.backends.cudnn, name) for name in ("conv", "rnn"))
    before: tuple[str, ...] = ()
    users = 0


@contextmanager
def full_fp32() -> Iterator[None]:
    """Without this, cuDNN's convolutions round their inputs to TF32."""
    with _Tf32.lock:
        if not _Tf32.users:
            _Tf32.before = tuple(switch.fp32_precision for switch in _Tf32.switches)
            for switch in _Tf32.switches:
                switch.fp32_precision = "ieee"
        _Tf32.users += 1
    try:
        yield
    finally:
        with _Tf32.lock:
            _Tf32.users -= 1
            for switch, precision in zip(_Tf32.switches, _Tf32.before, strict=True) if not _Tf32.users else ():
                switch.fp32_precision = precision
