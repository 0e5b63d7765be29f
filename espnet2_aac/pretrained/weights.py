"""Weights from files, without running code and without leaving any tensor to chance.

Building a module whose weights are about to be loaded, without first drawing random ones.
"""

from collections.abc import Mapping, Sized
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from espnet2_aac.cache.stamps import is_whole_zip
from espnet2_aac.errors import AacError, listing

type State = dict[str, Tensor]


def load_torch_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise AacError(f"{path}: no such file")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything
        raise AacError(
            f"{path}: not a readable checkpoint: it is damaged, cut off, or holds objects other than "
            "tensors, which are never loaded"
        ) from error
    if not isinstance(content, dict):
        raise AacError(f"{path}: holds a {type(content).__name__}, not named weights")
    return content


def load_checkpoint(path: Path) -> dict[str, Any]:
    """One that our training wrote, checked against its checksums."""
    if path.is_file() and not is_whole_zip(path):
        raise AacError(
            f"{path}: damaged or cut off. Restore it from a backup, or delete {path.parent} to train that phase again"
        )
    return load_torch_file(path)


def state_to_bytes(state: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({key: value.detach().cpu().contiguous().clone() for key, value in state.items()})


def state_from_bytes(data: bytes, where: object) -> State:
    try:
        return safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise AacError(f"{where}: the weights are damaged ({error})") from error


def with_prefix(state: Mapping[str, Tensor], prefix: str) -> State:
    """The entries under `prefix`, without it."""
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def load_strictly(module: nn.Module, state: Mapping[str, Tensor], where: object) -> None:
    require_fit(module.state_dict(), state, where)
    module.load_state_dict(state)


def require_fit(own: Mapping[str, Tensor], state: Mapping[str, Tensor], where: object) -> None:
    misfits = [
        f"{key} is {tuple(getattr(state[key], 'shape', ()))}, not {tuple(own[key].shape)}"
        for key in own
        if key in state and getattr(state[key], "shape", None) != own[key].shape
    ]
    problems = {
        "missing": [key for key in own if key not in state],
        "unexpected": [key for key in state if key not in own],
        "of another shape": misfits,
    }
    if found := [f"{kind}: {listing(keys, 3)}" for kind, keys in problems.items() if keys]:
        raise AacError(f"{where}: the weights do not fit the model. Tensors " + "; ".join(found))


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
