"""Reading settings strictly: YAML files, `--key value` overrides, and their check against a signature."""

import dataclasses
import inspect
import re
import shlex
import types
import typing
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal

import yaml

from espnet2_aac.errors import AacError, closest

type Conf = dict[str, Any]

_MAX_YAML_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    """Safe YAML in which `2e-4` is a number and a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is set twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _parse_yaml(text: str | bytes, where: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise AacError(f"{where}{line}: not valid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise AacError(f"{where}: not YAML text; save it as UTF-8") from error


def read_yaml(path: Path) -> Conf:
    """The mapping in a YAML file."""
    if path.stat().st_size > _MAX_YAML_BYTES:
        raise AacError(f"{path}: over the limit of 1 MB for a YAML file")
    content = _parse_yaml(path.read_bytes(), path)
    if not isinstance(content, dict | None):
        raise AacError(f"{path}: expected lines of the form 'key: value'")
    return content or {}


def read_config(path: Path, start: Conf | None = None, _children: tuple[Path, ...] = ()) -> Conf:
    """A YAML config, laid over the file that its key `base` names, or else over `start`."""
    if path.resolve() in _children:
        raise AacError(f"{path}: its 'base' leads back to itself")
    conf = read_yaml(path)
    if "base" in conf:
        start = read_config(path.parent / str(conf.pop("base")), start, (*_children, path.resolve()))
    return merge(start or {}, conf)


def merge(base: Conf, changes: Conf) -> Conf:
    """`changes` laid over `base`. Naming another component drops the old one's `<name>_conf`."""
    merged = dict(base)
    for key, value in changes.items():
        if key in base and str(base[key]).lower() != str(value).lower():
            merged.pop(f"{key}_conf", None)
    for key, value in changes.items():
        both_mappings = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both_mappings else value
    return merged


def parse_overrides(text: str, where: str, free_text: Collection[str] = ()) -> Conf:
    """ESPnet's command-line form of a config: `--max_epoch 3 --optim_conf lr=1e-3`.

    Values are YAML, except for the options in `free_text`, where a `#` or `:` is just that.
    """
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise AacError(f"{where}: {error} in {text!r}") from error
    options: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options.append((name.replace("-", "_"), [value] if equals else []))
        elif options:
            options[-1][1].append(word)
        else:
            raise AacError(f"{where}: expected --name before {word!r}")

    conf: Conf = {}
    for name, values in options:
        if not values:
            raise AacError(f"{where}: --{name} needs a value")
        if name in free_text:
            conf[name] = " ".join(values)
        elif name.endswith("_conf"):
            for value in values:
                conf = merge(conf, {name: _parse_nested(value, f"{where}: --{name}")})
        else:
            parsed = [_parse_yaml(value, where) for value in values]
            conf[name] = parsed if len(parsed) > 1 else parsed[0]
    return conf


def _parse_nested(word: str, where: str) -> Conf:
    """`a.b=1` or `{a: {b: 1}}`."""
    keys, equals, text = word.partition("=")
    value = _parse_yaml(text if equals else word, where)
    for key in reversed(keys.split(".") if equals else []):
        value = {key: value}
    if not isinstance(value, dict):
        raise AacError(f"{where} takes key=value, not {word!r}")
    return value


def check_arguments(target: Callable[..., Any], conf: object, where: str, given: int = 0) -> Conf:
    """`conf` as keyword arguments for `target`, refusing unknown keys and values of the wrong type.

    `given` counts the leading parameters that the caller fills in itself.
    """
    if not isinstance(conf, Mapping | None):
        raise AacError(f"{where}: expected 'key: value' settings, not {conf!r}")
    parameters = list(inspect.signature(target).parameters.values())[given:]
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    arguments = {}
    for key, value in (conf or {}).items():
        if key in named:
            arguments[key] = check_value(named[key].annotation, value, f"{where}: {key}")
        elif takes_any:
            arguments[key] = value
        else:
            raise AacError(f"{where}: unknown key {key!r}{closest(str(key), named)}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise AacError(f"{where}: {name!r} is required")
    return arguments


def build[T](kind: Callable[..., T], conf: object, where: str) -> T:
    """A settings dataclass from a mapping. Its own `ValueError` is given the place."""
    try:
        return kind(**check_arguments(kind, conf, where))
    except ValueError as error:
        raise AacError(f"{where}: {error}") from error


def check_value(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotated type. Annotations that YAML cannot express are not checked."""
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        others = [option for option in options if option is not types.NoneType]
        if len(others) < len(options) and (value is None or str(value).lower() in ("none", "null")):
            return None
        return check_value(others[0], value, where) if len(others) == 1 else value
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return value if isinstance(value, kind) else build(kind, value, where)
    if origin is Literal and value not in options:
        raise AacError(f"{where} must be one of {', '.join(options)}, not {value!r}")
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(value)
    if origin is dict:
        return check_value(dict, {} if value is None else value, where)
    if kind is float and type(value) is int:
        return float(value)
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}
    if kind in words and type(value) is not kind:
        raise AacError(f"{where} must be {words[kind]}, not {value!r}")
    return value


def require(condition: object, message: str) -> None:
    """For a dataclass's own checks; `build` adds the file's name."""
    if not condition:
        raise ValueError(message)


def require_positive(settings: object, *names: str) -> None:
    for name in names:
        require(getattr(settings, name) > 0, f"{name} must be above 0")


def flatten(conf: Conf, prefix: str = "") -> Conf:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat: Conf = {}
    for key, value in conf.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
