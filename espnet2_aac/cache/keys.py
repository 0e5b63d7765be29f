"""Computes the keys of stored results. A key is a short digest of what decides a result, and of nothing else.

So a key covers the content of a file but not its time, and the code of a plug-in but not its comments.
"""

import ast
import hashlib
import inspect
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from espnet2_aac.config import Conf
from espnet2_aac.registry import Registry

_ENCODER = json.JSONEncoder(sort_keys=True, default=lambda v: str(v) if isinstance(v, Path) else asdict(v))
_QUICK_TO_HASH = 10**7  # bytes
_RECIPE_FOLDERS = ("conf", "data", "downloads", "dump", "exp", "local", "utils")


def digest(*values: Any) -> str:
    """Return a short hash of JSON values, paths and dataclasses."""
    return hashlib.sha256(_ENCODER.encode(values).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """Return a short hash of a file's bytes."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def content_digest(path: Path) -> str | None:
    """Return a hash of a file, or of the visible files below a folder. A folder without any gives None.

    The hash of something large is remembered until the size or time of one of its files changes.
    """
    from espnet2_aac.cache.entries import read_cached_bytes, user_cache, write_cached_bytes

    below = {str(file.relative_to(path)): file for file in sorted(_files_below(path))}
    files = {name: file for name, file in below.items() if not re.search(r"(^|/)(\.|__pycache__)", name)}
    files = {"": path} if path.is_file() else files
    stats = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, files.values())]
    key, is_large = digest(path.resolve(), list(files), stats), sum(stat[0] for stat in stats) > _QUICK_TO_HASH
    if is_large and (known := read_cached_bytes(user_cache("digests"), key, "")):
        return known.decode()
    content = digest({name: file_digest(file) for name, file in files.items()})
    if is_large:
        write_cached_bytes(user_cache("digests"), key, "", content.encode())
    return content if files else None


def signature(value: Any) -> Any:
    """Return the settings `value`, with a hash of the content beside each text that names a local file or folder."""
    if isinstance(value, dict):
        return {key: signature(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(signature, value))
    return [str(value), content_digest(Path(value).expanduser())] if names_local_path(value) else value


def names_local_path(value: Any) -> bool:
    """Tell whether a setting is the path of an existing file or folder.

    A bare word counts only as a file or a model's folder, so that a setting such as `data` is not taken for a folder.
    """
    if not isinstance(value, str | Path) or not re.search(r"\w", str(value)):
        return False
    path = os.path.expanduser(value)  # os.path, unlike Path, takes any text, such as a long prompt
    return os.path.exists(path) if "/" in path else os.path.isfile(path) or os.path.isfile(f"{path}/config.json")


def component_key(registry: Registry, name: str, conf: Conf) -> str:
    """Return the key of a component, which covers its settings, the files that they name, and a plug-in's code."""
    if registry.is_built_in(name):
        return digest(name, signature(conf), None)
    return digest(name, conf, code_digest(registry, name), input_files(registry, name, conf))


def input_files(registry: Registry, name: str, conf: Conf) -> dict[str, str]:
    """Return a hash of each file or folder that a component's settings name, a plug-in's defaults included."""
    is_plug_in = not registry.is_built_in(name)
    paths = [
        str(value)
        for value in _leaves(registry.defaults(name) | conf if is_plug_in else conf)
        if names_local_path(value) or (is_plug_in and _names_folder(value))
    ]
    return {path: content for path in paths if (content := content_digest(Path(path).expanduser()))}


def code_digest(registry: Registry, name: str) -> str | None:
    """Return a hash of a plug-in's code without comments and docstrings, or None for a built-in component.

    It covers the plug-in's module, and the modules of the same package or folder which that one imports.
    """
    if registry.is_built_in(name):
        return None
    module = inspect.getmodule(registry.get_class(name))
    if module is None or not str(getattr(module, "__file__", "")).endswith(".py"):
        return None
    source, package = Path(str(module.__file__)), module.__package__ or ""
    root = source.parents[len(package.split(".")) if package else 0]
    is_installed = root.name in ("site-packages", "dist-packages")
    code: dict[Path, str] = {}
    waiting = [source]
    while waiting:
        if (path := waiting.pop()) in code or not path.is_file():
            continue
        code[path], imported = _parse_module(path.read_bytes(), path.parent.relative_to(root).parts)
        for parts in imported:
            is_library = parts[0] == "espnet2_aac" or parts[0] in sys.stdlib_module_names
            if not is_library and (not is_installed or parts[0] == package.partition(".")[0]):
                waiting += [root.joinpath(*parts).with_suffix(".py"), root.joinpath(*parts, "__init__.py")]
    return digest(sorted(code.values()))


def _files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files below a folder, also through links to folders, unless a link leads back to one `above`."""
    if (place := folder.resolve()) not in above:
        for path in folder.glob("*"):
            if path.is_dir():
                yield from _files_below(path, (*above, place))
            elif path.is_file():
                yield path


@cache
def _parse_module(source: bytes, package: tuple[str, ...]) -> tuple[str, list[list[str]]]:
    """Return a module's code without comments and docstrings, and the modules that it imports."""
    tree = _WithoutDocstrings().visit(ast.parse(source))
    return ast.unparse(tree), list(_imported_modules(tree, package))


class _WithoutDocstrings(ast.NodeTransformer):
    """Removes every statement that is only a text from a syntax tree."""

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        """Drop a statement that is only a constant, such as a docstring, and keep any other."""
        return None if isinstance(node.value, ast.Constant) else node


def _imported_modules(tree: ast.AST, package: tuple[str, ...]) -> Iterator[list[str]]:
    """Yield the parts of each dotted name that the code imports and that may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) + 1 - node.level] if node.level else ()
            base = [*parent, *(node.module.split(".") if node.module else ())]
            yield from filter(None, [base, *([*base, alias.name] for alias in node.names)])


def _leaves(value: Any) -> Iterator[Any]:
    """Yield every single value in nested settings."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _names_folder(value: Any) -> bool:
    """Tell whether a bare word is a folder here, other than those that every recipe has."""
    is_word = isinstance(value, str) and re.fullmatch(r"\w[\w.-]*", value)
    return bool(is_word) and value not in _RECIPE_FOLDERS and os.path.isdir(value)
