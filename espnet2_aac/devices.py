"""Whether PyTorch can compute on a device.

fp32 that is fp32 on a GPU too.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from espnet2_aac.errors import AacError, first_line

OTHER_BUILD = (
    "The default PyTorch needs NVIDIA's driver 580 or later, and a T4 or a newer card. For an older driver or card, "
    "install another build: tools/install.sh --torch cu126"
)


def usable_device(name: str | torch.device | None) -> str:
    """`name`, or by default a GPU if there is one, once a kernel has run on it."""
    name = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    try:
        torch.ones(8, device=name).sum().item()  # allocating alone succeeds on a card that the build has no code for
    except (RuntimeError, AssertionError, ImportError) as error:  # the last two: a build without that backend
        way_out = f". {OTHER_BUILD}" if name.startswith("cuda") else ""
        raise AacError(f"the device {name!r} cannot be used ({first_line(error)[:100]}){way_out}") from error
    return name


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
