"""Configs as mappings: YAML files and `--key value` overrides, laid over each other."""

import re
import shlex
from collections.abc import Collection, Iterable
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from espnet2_aac.errors import AacError

type Conf = dict[str, Any]

_MAX_YAML_BYTES = 1 << 20
_MAX_VALUES = 100_000  # with aliases written out
_MAX_DEPTH = 30
_KEYS = re.compile(r"[\w.]+:\w+|[^.]+")  # the dots of package.module:Class part no keys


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
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise AacError(f"{where}{line}: not valid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise AacError(f"{where}: not YAML text; save it as UTF-8") from error
    except ValueError as error:  # such as 2024-13-45, which YAML takes for a date
        raise AacError(f"{where}: a value cannot be read ({error}); put it in quotes if it is text") from error
    except RecursionError:
        raise AacError(f"{where}: nested more than {_MAX_DEPTH} levels deep") from None
    _check_size(content, where)
    return content


def _check_size(content: Any, where: object) -> None:
    """A few lines of aliases can stand for billions of values, or for themselves."""
    level, count = [content], 0
    for _ in range(_MAX_DEPTH):
        groups = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if (count := count + sum(map(len, groups))) > _MAX_VALUES:
            raise AacError(f"{where}: over the limit of {_MAX_VALUES:,} values")
        level = [item for group in groups for item in group]
    if level:
        raise AacError(f"{where}: nested more than {_MAX_DEPTH} levels deep")


def read_yaml(path: Path) -> Conf:
    """The mapping in a YAML file."""
    if path.stat().st_size > _MAX_YAML_BYTES:
        raise AacError(f"{path}: over the limit of 1 MB for a YAML file")
    content = _parse_yaml(path.read_bytes(), path)
    if not isinstance(content, dict | None):
        raise AacError(f"{path}: expected lines of the form 'key: value'")
    return content or {}


def read_config(path: Path, start: Conf | None = None, former: bool = False, _children: tuple[Path, ...] = ()) -> Conf:
    """A YAML config, laid over the file that its key `base` names, or else over `start`.

    With `former`, a file gives way to the one that its key `formerly` names.
    """
    if path.resolve() in _children:
        raise AacError(f"{path}: its 'base' leads back to itself")
    conf = read_yaml(path)
    if (earlier := conf.pop("formerly", None)) and former:
        conf = {"base": earlier}
    if "base" in conf:
        start = read_config(path.parent / str(conf.pop("base")), start, former, (*_children, path.resolve()))
    return merge(start or {}, conf)


def merge(base: Conf, changes: Conf) -> Conf:
    """`changes` laid over `base`. Naming another component drops the old one's `<name>_conf`."""
    merged = dict(base)
    for key, value in changes.items():
        if key in base and not isinstance(value, dict | list) and str(base[key]).lower() != str(value).lower():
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
        elif name.endswith("_conf") or (name in ("losses", "set_weights") and "=" in values[0]):
            conf = merge(conf, {name: parse_assignments(values, f"{where}: --{name}")})
        else:
            parsed = [_parse_yaml(value, where) for value in values]
            conf[name] = parsed if len(parsed) > 1 else parsed[0]
    return conf


def parse_assignments(words: Iterable[str], where: str) -> Conf:
    """Each word is `a.b=1` or `{a: {b: 1}}`."""
    return reduce(merge, (_parse_nested(word, where) for word in words), {})


def _parse_nested(word: str, where: str) -> Conf:
    keys, equals, text = word.partition("=")
    value = _parse_yaml(text if equals else word, where)
    for key in reversed(_KEYS.findall(keys) if equals else []):
        value = {key: value}
    if not isinstance(value, dict):
        raise AacError(f"{where} takes key=value, not {word!r}")
    return value


def flatten(conf: Conf, prefix: str = "") -> Conf:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat: Conf = {}
    for key, value in conf.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
