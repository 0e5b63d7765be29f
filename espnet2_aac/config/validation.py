"""Validates settings with pydantic, and turns its errors into messages that name the file and the key."""

import dataclasses
import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Literal, NotRequired, TypedDict, dataclass_transform

import pydantic
from pydantic_core import ErrorDetails

from espnet2_aac.config import Conf
from espnet2_aac.errors import AacError, closest

_CLOSED = pydantic.ConfigDict(extra="forbid", defer_build=True)
_WANTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "text",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "a mapping",
    "dataclass_type": "'key: value' settings",
    "greater_than": "above {gt:,g}",
    "greater_than_equal": "at least {ge:,g}",
    "less_than": "below {lt:,g}",
    "less_than_equal": "at most {le:,g}",
    "literal_error": "one of {expected}",
}


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def settings[T](kind: type[T]) -> type[T]:
    """Make a class into a frozen pydantic dataclass that refuses unknown keys, infinities and NaN."""
    return pydantic.dataclasses.dataclass(kind, frozen=True, config=_CLOSED | {"allow_inf_nan": False})  # type: ignore[return-value]


def require(condition: object, message: str) -> None:
    """Raise a ValueError unless `condition` holds. In a `__post_init__`, `build` adds the file's name to it."""
    if not condition:
        raise ValueError(message)


def build[T](kind: type[T], conf: object, where: str) -> T:
    """Validate a mapping, and build a group of settings from it.

    Args:
        kind: The class of the settings.
        conf: The mapping, as read from YAML or JSON.
        where: How error messages name it, such as a file's path.

    Raises:
        AacError: If a key is unknown or missing, or a value is of the wrong type or out of range.
    """
    # As JSON, since there pydantic's strict mode fits YAML: a list is a tuple and 1 a float, but "1" is no number.
    text = json.dumps(_normalise_empty(kind, {} if conf is None else conf), default=_to_json)
    try:
        return pydantic.TypeAdapter(kind).validate_json(text, strict=True)
    except pydantic.ValidationError as error:
        # A misspelt key comes first, since it may be why another one is missing.
        first = min(error.errors(), key=lambda found: not found["type"].startswith(("extra", "unexpected")))
        raise AacError(_message(kind, first, where)) from error


def check_arguments(target: Callable[..., Any], conf: object, where: str, given: int = 0) -> Conf:
    """Check settings against the signature of a class or function, and return them as keyword arguments.

    Args:
        target: What will be called, such as a plug-in's class.
        conf: The settings.
        where: How error messages name them.
        given: How many leading arguments the caller supplies itself.

    Raises:
        AacError: If a setting is unknown, missing or of the wrong type.
    """
    fields: dict[str, Any] = {}
    config = _CLOSED
    for parameter in list(inspect.signature(target).parameters.values())[given:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            config = _CLOSED | {"extra": "allow"}
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            kind = _checkable(parameter.annotation)
            fields[parameter.name] = kind if parameter.default is parameter.empty else NotRequired[kind]
    return build(pydantic.with_config(config)(TypedDict("Arguments", fields)), conf, where)  # type: ignore[operator]


def as_plain(value: Any) -> Any:
    """Convert a value to the types that a config has, so that a dataclass becomes a mapping and a tuple a list."""
    return json.loads(json.dumps(value, default=_to_json))


def _checkable(annotation: Any) -> Any:
    """Reduce a parameter's annotation to a type that a YAML value can be checked against, or else to Any."""
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union) and types.NoneType in options:
        others = [option for option in options if option is not types.NoneType]
        return typing.Optional[_checkable(others[0]) if len(others) == 1 else Any]  # noqa: UP045
    if origin is typing.Annotated and options[0] in (int, float):  # such as pydantic's PositiveInt
        return annotation
    if annotation in (bool, int, float, str) or origin is Literal or dataclasses.is_dataclass(annotation):
        return annotation
    return {tuple: tuple[Any, ...], dict: dict[str, Any]}.get(origin or annotation, Any)


def _to_json(value: Any) -> Any:
    """Convert a value that JSON lacks: a dataclass to a mapping, and anything else to text."""
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) else str(value)  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _fields(kind: Any) -> dict[str, Any]:
    """Return the type of each field if `kind` is a group of settings, or an optional one, and otherwise {}."""
    for option in (kind, *typing.get_args(kind)[:1]):
        if dataclasses.is_dataclass(option) or typing.is_typeddict(option):
            return typing.get_type_hints(option)
    return {}


def _normalise_empty(kind: Any, value: Any) -> Any:
    """Read the text `none` as None where that is allowed, and a group with no lines under it as an empty one."""
    if types.NoneType in typing.get_args(kind):
        if value is None or (isinstance(value, str) and value.lower() in ("none", "null")):
            return None
    elif value is None and (typing.get_origin(kind) is dict or _fields(kind)):
        return {}
    if isinstance(value, Mapping) and (fields := _fields(kind)):
        return {str(key): _normalise_empty(fields.get(key), item) for key, item in value.items()}
    return value


def _message(kind: Any, error: ErrorDetails, where: str) -> str:
    """Word one of pydantic's errors as a message that names the key, what it must be, and what it is."""
    names, context = [name for name in error["loc"] if isinstance(name, str)], error.get("ctx", {})
    place, group = ": ".join([where, *names]), ": ".join([where, *names[:-1]])
    match error["type"]:
        case "extra_forbidden" | "unexpected_keyword_argument":
            for name in names[:-1]:
                kind = _fields(kind).get(name)
            return f"{group}: unknown key {names[-1]!r}{closest(names[-1], _fields(kind))}"
        case "missing":
            return f"{group}: {names[-1]!r} is required"
        case "value_error":
            return f"{place}: {context['error']}"
        case cause if cause in _WANTED:
            wanted = _WANTED[cause].format(**context)
            wanted = wanted.replace("'", "").replace(" or ", ", ") if cause == "literal_error" else wanted
            return f"{place} must be {wanted}, not {error['input']!r:.100}"
    return f"{place}: {error['msg']}"
