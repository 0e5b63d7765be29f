"""`F.linear` in each precision, for a weight (N, K) that stays the same. Inputs and results are fp32.

A CPU uses the oneDNN operators that `torch.compile` would choose: PyTorch's default BLAS is up to several times
slower. With `pack`, the weight is laid out for them once.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

type Product = Callable[[Tensor, Tensor | None], Tensor]  # of the input (..., K) and the bias

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_INSTRUCTIONS = {"bf16": ("avx512_bf16", "amx_bf16"), "int8": ("avx512_vnni", "avx_vnni", "amx_int8")}
_USUAL_ROWS = 64  # a hint for the layout, which serves any number
_ZERO = 128  # VNNI multiplies unsigned by signed bytes, so inputs are shifted


@cache
def is_native(precision: str) -> bool:
    """Whether this CPU computes in it. If not, values are rounded to it and multiplied in fp32."""
    has = torch.cpu.get_capabilities()
    return precision == "fp32" or (_HAS_ONEDNN and any(map(has.get, _INSTRUCTIONS[precision])))


def fp32_product(weight: Tensor, pack: bool) -> Product:
    if not (_HAS_ONEDNN and weight.is_cpu):
        return lambda x, bias: F.linear(x, weight, bias)
    weight = weight.contiguous()
    own = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS) if pack else weight
    return lambda x, bias: torch.ops.mkldnn._linear_pointwise(x, own, bias, "none", [], "")


def bf16_product(weight: Tensor, pack: bool) -> Product:
    dtype = torch.float32 if weight.is_cpu and not is_native("bf16") else torch.bfloat16
    product = fp32_product(weight.bfloat16().to(dtype), pack)
    return lambda x, bias: product(x.bfloat16().to(dtype), None if bias is None else bias.to(dtype)).float()


def int8_product(weight: Tensor, pack: bool) -> Product:
    """Each row of the weight and of the input has its own scale, so no token's rounding depends on another's."""
    scales = _scales(weight)
    whole = (weight / scales).round_()
    scales, shift = scales[:, 0], -_ZERO * whole.sum(dim=1) * scales[:, 0]
    if is_native("int8"):
        packed = torch.ops.onednn.qlinear_prepack(whole.to(torch.int8).contiguous(), [_USUAL_ROWS, weight.size(1)])
        rest = (1.0, 0, packed, scales, torch.zeros(len(scales), dtype=torch.long), shift, 1.0, 0, torch.float32)

        def multiply(shifted: Tensor) -> Tensor:
            return torch.ops.onednn.qlinear_pointwise(shifted, *rest, "none", [], "")
    else:
        plain = fp32_product(whole.mul_(scales[:, None]), pack)

        def multiply(shifted: Tensor) -> Tensor:
            return plain(shifted.float().sub_(_ZERO), None)

    def product(x: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.reshape(-1, x.size(-1))
        own = _scales(rows)
        # The cast is four times as quick by way of int16.
        y = multiply((rows * own.reciprocal()).add_(_ZERO + 0.5).short().byte()).mul_(own)
        return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], -1)

    return product


def _scales(rows: Tensor) -> Tensor:
    """(R, 1). Two reductions are quicker than `aminmax` or `abs`."""
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-20) / 127


PRODUCTS = {"fp32": fp32_product, "bf16": bf16_product, "int8": int8_product}
