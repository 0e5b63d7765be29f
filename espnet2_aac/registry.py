"""From a component's name to its class: a built-in, an entry point, or `package.module:Class`."""

import inspect
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from espnet2_aac.config import Conf
from espnet2_aac.config.validation import check_arguments
from espnet2_aac.errors import AacError, closest, first_line


class MissingPlugIn(AacError):
    name = ""  # as a config has it

    def named(self, name: str) -> "MissingPlugIn":
        self.name = name
        return self


@dataclass(frozen=True)
class Registry:
    kind: str  # "encoder"
    group: str  # "encoders": its entry points are in espnet2_aac.encoders
    conf_key: str  # that holds its settings in a config
    built_in: Mapping[str, str]  # name to "module:Class", imported only when chosen

    def table(self) -> dict[str, str]:
        from importlib.metadata import entry_points

        installed = entry_points(group=f"espnet2_aac.{self.group}")
        return {point.name: point.value for point in installed} | dict(self.built_in)

    def target(self, name: str) -> str:
        """`module:Class`, with nothing imported."""
        target = self.built_in.get(name.lower()) or (name if ":" in name else self.table().get(name))
        if target is None:
            known = sorted(self.table())
            raise MissingPlugIn(
                f"unknown {self.kind} {name!r}. Known: {', '.join(known)}{closest(name, known)}; "
                "or give package.module:Class"
            ).named(name)
        return target

    def get_class(self, name: str) -> type:
        target = self.target(name)
        try:
            return pkgutil.resolve_name(target)
        except (ImportError, AttributeError, ValueError) as error:
            raise MissingPlugIn(f"cannot import the {self.kind} {target!r}: {first_line(error)}").named(name) from error

    def arguments(self, name: str, conf: Conf, given: int = 0) -> Conf:
        """`conf`, checked against the class. `given` counts leading arguments that do not come from the config."""
        return check_arguments(self.get_class(name), conf, f"{self.conf_key} of {name!r}", given)

    def build(self, name: str, conf: Conf, *given: Any) -> Any:
        return self.get_class(name)(*given, **self.arguments(name, conf, len(given)))

    def assets(self, name: str, conf: Conf, given: int = 0) -> list[Any]:
        """The answer of its optional static method `assets`, which gets `conf` with the constructor's defaults."""
        component, arguments = self.get_class(name), self.arguments(name, conf, given)
        return list(component.assets(self.defaults(name) | arguments)) if hasattr(component, "assets") else []

    def defaults(self, name: str) -> Conf:
        parameters = inspect.signature(self.get_class(name)).parameters.values()
        return {
            parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
        }

    def package(self, name: str) -> str | None:
        """The installed distribution that a plug-in comes from."""
        from importlib.metadata import entry_points, packages_distributions

        for point in entry_points(group=f"espnet2_aac.{self.group}"):
            if name in (point.name, point.value) and point.dist:
                return point.dist.name
        return next(iter(packages_distributions().get(name.partition(":")[0].partition(".")[0], ())), None)
