"""The arithmetic of inference: its matrix product, and fp32 that is fp32."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkldnn.is_available()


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


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, through oneDNN where no gradient is needed on a CPU.

    Both compute in fp32. PyTorch's default BLAS is up to several times slower on the short, wide
    products of decoding; this is the operator that `torch.compile` puts in its place.
    """
    if _HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class Linear(nn.Linear):
    """`nn.Linear` on top of `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def use_fast_linear(module: nn.Module) -> None:
    """Turn the plain Linear layers in another library's module into ours. They keep their parameters."""
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
