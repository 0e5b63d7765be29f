"""The precision of inference. Inside an `Arithmetic`, any module's matrix products use the quickest kernel for it.

Only products and convolutions are rounded. What they return is fp32, and so are norms, softmax and scores.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from espnet2_aac import kernels
from espnet2_aac.errors import AacError

logger = logging.getLogger(__name__)

_FEW_OUTPUTS = 16  # a layer with fewer gains nothing from rounding


class Arithmetic(TorchFunctionMode):
    """A context for the thread that enters it; threads can share one. It leaves training and autocast alone.

    Args:
        packs: keep a copy of each weight in the kernel's own layout. In reduced precision it always does.
    """

    def __init__(self, precision: str, device: str, packs: bool = True) -> None:
        super().__init__()
        self.precision, self._packs = precision, packs or precision != "fp32"
        self._products: Any = WeakIdKeyDictionary()
        on_cpu = torch.device(device).type == "cpu"
        if precision == "int8" and not on_cpu:
            raise AacError(f"the precision int8 is for CPUs. On {device}, use bf16")
        if on_cpu and not kernels.is_native(precision):
            _note_missing_instructions(precision)
        # Products of two activations, and convolutions, are bf16 beside int8 too.
        self._halves = precision != "fp32" and (kernels.is_native("bf16") or not on_cpu)
        self._handlers: dict[Any, Callable[..., Tensor | None]] = {F.linear: self._linear, torch.addmm: self._addmm}
        if self._halves:
            self._handlers |= {function: _in_bf16(function) for function in (F.conv1d, F.conv2d)}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (handler := self._handlers.get(function)) and not kwargs and _is_plain_inference(args):
            return result if (result := handler(*args)) is not None else function(*args)
        return function(*args, **(kwargs or {}))

    def wrap[**P, T](self, function: Callable[P, T]) -> Callable[P, T]:
        def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
            with self:
                return function(*args, **kwargs)

        return wrapped

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False) -> Tensor | None:
        if weight.ndim != 2 or x.ndim < 2 or not x.numel():
            return None
        matrix = weight.T if transposed else weight
        if len(matrix) < _FEW_OUTPUTS:
            return None
        if not (self._packs and isinstance(weight, nn.Parameter)):
            return (kernels.bf16_product if self._halves else kernels.fp32_product)(matrix, False)(x, bias)
        version, product = self._products.get(weight, (None, None))
        if version != (now := (weight.data_ptr(), weight.is_inference() or weight._version, transposed)):
            product = kernels.PRODUCTS[self.precision](matrix.detach(), True)
            self._products[weight] = now, product
        return product(x, bias)

    def _addmm(self, bias: Tensor, x: Tensor, weight: Tensor) -> Tensor | None:
        """GPT-2's layers keep their weights transposed."""
        return self._linear(x, weight, bias, transposed=True) if bias.shape == weight.shape[1:] else None


def _is_plain_inference(args: tuple[Any, ...]) -> bool:
    return (
        not torch.is_grad_enabled()
        and args[0].dtype == args[1].dtype == torch.float32
        and not torch.is_autocast_enabled("cpu" if args[0].is_cpu else "cuda")
    )


def _in_bf16(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args: function(*(a.bfloat16() if isinstance(a, Tensor) else a for a in args)).float()


@cache
def _note_missing_instructions(precision: str) -> None:
    needed = {"bf16": "AVX512-BF16 or AMX", "int8": "VNNI or AMX"}[precision]
    logger.warning("This CPU has no %s instructions, so %s will be no faster than fp32", needed, precision)
