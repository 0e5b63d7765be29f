"""An entry of `init_param`, in ESPnet's form: `MODEL:FROM:TO:EXCLUDED,EXCLUDED`. All but the model may be left out."""

from dataclasses import dataclass
from typing import Self

from espnet2_aac.validation import require


@dataclass(frozen=True)
class InitParam:
    text: str
    model: str
    source: str
    target: str
    excluded: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        require(
            text.count(":") <= 3 and not text.startswith(":"), f"init_param: {text!r} is not MODEL:FROM:TO:EXCLUDED"
        )
        model, source, target, excluded = (text + ":::").split(":")[:4]
        left_out = tuple(_full_name(name) for name in excluded.split(",") if name)
        return cls(text, model, _full_name(source or "model"), _full_name(target or source or "model"), left_out)


def _full_name(name: str) -> str:
    """`decoder` stands for `model.decoder`."""
    return name if name.partition(".")[0] in ("model", "encoder") else f"model.{name}"
