"""The page's results as HTML. The templates escape every text."""

import base64
import itertools
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from espnet2_aac.demo.listening import Heard, Part
from espnet2_aac.demo.preview import TICKS
from espnet2_aac.inference.captioner import Caption
from espnet2_aac.inference.subtitles import SUBTITLES


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes}:{tenths / 10:04.1f}".removesuffix(".0")


def _data_url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


_TEMPLATES = Environment(
    loader=PackageLoader("espnet2_aac.demo"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters["clock"] = _clock


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(values)


def result(heard: Heard, audio_url: str, spectrogram: bytes) -> str:
    return render(
        "result",
        heard=heard,
        seconds=heard.parts[-1].end,
        runs=[list(run) for _, run in itertools.groupby(heard.parts, lambda part: part.caption)],
        audio_url=audio_url,
        picture_url=_data_url(spectrogram, "image/jpeg"),
        ticks=TICKS,
        subtitles={suffix: _data_url(heard.subtitles(suffix).encode(), f"text/{suffix}") for suffix in SUBTITLES},
    )


def rating(typed: str, rated: Sequence[Caption], part: Part, is_whole: bool) -> str:
    """`rated` are the typed caption and then the model's."""
    own, *others = rated
    ahead = sum(other.score > own.score and other.text != own.text for other in others)
    return render("rating", typed=typed, rated=own, others=others, part=part, ahead=ahead, is_whole=is_whole)
