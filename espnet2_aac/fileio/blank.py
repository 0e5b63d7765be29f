"""Building a module whose weights are about to be loaded, without first drawing random ones."""

from collections.abc import Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

_DRAWS = {"normal_", "uniform_", "kaiming_uniform_"}  # by name, since transformers wraps those of `nn.init`


class BlankParameters(TorchFunctionMode):
    """In the thread that enters it, a parameter that would be filled at random is zero. Other tensors are drawn."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in _DRAWS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                tensor.detach().zero_()
                return tensor
        return function(*args, **kwargs)


def blank_unless(plug_ins: Sized) -> AbstractContextManager[Any]:
    """A plug-in may keep something of its random start that it does not store."""
    return nullcontext() if plug_ins else BlankParameters()
