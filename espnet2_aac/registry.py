"""Finds a component's class by its name, which is a built-in, an entry point, or `package.module:Class`."""

import inspect
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from espnet2_aac.config import Conf
from espnet2_aac.config.validation import check_arguments
from espnet2_aac.errors import AacError, closest, first_line


class MissingPlugIn(AacError):
    """Raised when a component cannot be found or imported. `name` is its name as the config spells it."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class Registry:
    """The components of one kind, such as the audio encoders, that a config can choose by name."""

    kind: str  # "encoder"
    group: str  # "encoders": its entry points are in espnet2_aac.encoders
    conf_key: str  # that holds its settings in a config
    built_in: Mapping[str, str]  # name to "module:Class", imported only when chosen

    def table(self) -> dict[str, str]:
        """Return the `module:Class` of every built-in and installed component, by name."""
        from importlib.metadata import entry_points

        installed = entry_points(group=f"espnet2_aac.{self.group}")
        return {point.name: point.value for point in installed} | dict(self.built_in)

    def is_built_in(self, name: str) -> bool:
        """Tell whether a name, in any letter case, is that of a built-in component and not of a plug-in."""
        return name.lower() in self.built_in

    def target(self, name: str) -> str:
        """Return the `module:Class` that a name stands for, without importing it, or raise `MissingPlugIn`."""
        target = self.built_in.get(name.lower()) or (name if ":" in name else self.table().get(name))
        if target is None:
            known = sorted(self.table())
            choices = f"{', '.join(known)}{closest(name, known)}; or give package.module:Class"
            raise MissingPlugIn(f"unknown {self.kind} {name!r}. Known: {choices}", name)
        return target

    def get_class(self, name: str) -> type:
        """Import and return the class that a name stands for, or raise `MissingPlugIn`."""
        target = self.target(name)
        try:
            return pkgutil.resolve_name(target)
        except (ImportError, AttributeError, ValueError) as error:
            raise MissingPlugIn(f"cannot import the {self.kind} {target!r}: {first_line(error)}", name) from error

    def arguments(self, name: str, conf: Conf, given: int = 0) -> Conf:
        """Check a component's settings against its constructor, and return them as keyword arguments.

        Args:
            name: The component's name.
            conf: Its settings from the config.
            given: How many leading arguments the caller supplies itself.

        Raises:
            AacError: If a setting is unknown, missing or of the wrong type.
        """
        return check_arguments(self.get_class(name), conf, f"{self.conf_key} of {name!r}", given)

    def build(self, name: str, conf: Conf, *given: Any) -> Any:
        """Construct the named component from the leading arguments `given` and its checked settings `conf`."""
        return self.get_class(name)(*given, **self.arguments(name, conf, len(given)))

    def assets(self, name: str, conf: Conf, given: int = 0) -> list[Any]:
        """Return the downloads that a component needs, without constructing it.

        They come from its optional static method `assets`, which gets `conf` with the constructor's defaults.
        """
        component, arguments = self.get_class(name), self.arguments(name, conf, given)
        return list(component.assets(self.defaults(name) | arguments)) if hasattr(component, "assets") else []

    def defaults(self, name: str) -> Conf:
        """Return the default value of each of the constructor's arguments that has one."""
        parameters = inspect.signature(self.get_class(name)).parameters.items()
        return {key: parameter.default for key, parameter in parameters if parameter.default is not parameter.empty}

    def package(self, name: str) -> str | None:
        """Return the name of the installed distribution that a plug-in comes from, or None if there is none."""
        from importlib.metadata import entry_points

        for point in entry_points(group=f"espnet2_aac.{self.group}"):
            if name in (point.name, point.value) and point.dist:
                return point.dist.name
        return next(iter(_distributions(tuple(sys.path)).get(name.partition(":")[0].partition(".")[0], ())), None)


@cache
def _distributions(search_path: tuple[str, ...]) -> Mapping[str, list[str]]:
    """Return the installed distributions by top-level module. This takes seconds, so it is done once for a path."""
    from importlib.metadata import packages_distributions

    return packages_distributions()
