"""A static page for error analysis: each clip's audio, references and candidates, for one system or two.

The words that a system's captions miss, and those that they invent.

Where a report's player finds each clip.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader

from espnet2_aac.data.atomic import copy_file, write_text
from espnet2_aac.data.captions import normalize_caption
from espnet2_aac.data.datadir import TO_THE_END, Clip
from espnet2_aac.data.formats import Record
from espnet2_aac.decode.hypothesis import Hypothesis
from espnet2_aac.errors import AacError, listing
from espnet2_aac.metrics.catalog import label, shown
from espnet2_aac.metrics.cider import CiderD
from espnet2_aac.metrics.statistics import Difference
from espnet2_aac.progress import progress
from espnet2_aac.reports.tables import span

logger = logging.getLogger(__name__)


_FUNCTION_WORDS = re.compile(
    "a|an|the|some|and|or|but|as|while|when|then|that|which|of|in|on|at|to|by|with|from|for|into|is|are|was|were"
    "|be|been|being|it|its|their|they|them|there|this|has|have|can"
)


@dataclass(frozen=True)
class WordErrors:
    missed: list[str]  # two references have it, or the only one, and the caption has not
    invented: list[str]  # the caption has it, and no reference


class Vocabulary:
    """A set's words. `chirp`, `chirps` and `chirping` are one, under the form that `texts` have most often."""

    def __init__(self, texts: Iterable[str]) -> None:
        counts = Counter(word for text in texts for word in normalize_caption(text).split())
        self._forms = {_stem(word): word for word, _ in reversed(counts.most_common())}

    def errors(self, caption: str, references: Sequence[str]) -> WordErrors:
        said, heard = self._words(caption), Counter(word for text in references for word in self._words(text))
        agreed = {word for word, count in heard.items() if count >= min(2, len(references))}
        return WordErrors(sorted(agreed - said), sorted(said - heard.keys()))

    def _words(self, text: str) -> set[str]:
        words = (word for word in normalize_caption(text).split() if not _FUNCTION_WORDS.fullmatch(word))
        return {self._forms.get(_stem(word), word) for word in words}


@cache
def _stem(word: str) -> str:
    """Without a regular English ending. `ring` and `speed` have none, and `hum` joins `humming`."""
    word = re.sub(r"(?<=..[^su])s$", "", word)
    word = re.sub(r"^(.*[aeiouy].*)(ing|(?<!e)ed)$", r"\1", word)
    word = re.sub(r"(?<=..)e$", "", word)
    return re.sub(r"(?<=..)i$", "y", re.sub(r"([^aeiou])\1$", r"\1", word))


_RATE = 44100


def href(target: Path, page: Path) -> str:
    """Relative, so that the page needs no server."""
    return "./" + quote(os.fsencode(os.path.relpath(target.resolve(), page.parent.resolve())))


def linked_audio(clips: Sequence[Clip], page: Path) -> list[str | None]:
    """None for a clip that a browser cannot play where it lies: one in an ark, or one channel of a file."""

    def link(clip: Clip) -> str:
        times = ",".join(f"{seconds:f}" for seconds in clip.span or () if seconds != TO_THE_END)
        return href(clip.path, page) + (f"#t={times}" if times else "")

    if missing := _missing(clips):
        logger.warning("%s cannot play %d missing audio files, such as %s", page, len(missing), missing[0])
    return [link(clip) if clip.offset is None and clip.channel is None else None for clip in clips]


def copied_audio(clips: Sequence[Clip], page: Path) -> list[str | None]:
    """Into a folder beside the page, under numbers, which every file system and archive can hold.

    Of a longer recording, only the clip is given away.
    """
    from espnet2_aac.audio.clips import read_clip, write_audio

    if missing := _missing(clips):
        raise AacError(f"audio files to copy are missing: {listing(missing, 5)}")
    links: list[str | None] = []
    for number, clip in enumerate(progress(clips, "audio"), 1):
        stem = audio_folder(page) / f"{number:05d}"
        if (clip.span, clip.channel, clip.offset) == (None, None, None):
            copy_file(clip.path, target := stem.with_suffix(clip.path.suffix))
        else:
            write_audio(target := stem.with_suffix(".flac"), read_clip(clip, _RATE).wave, _RATE)
        links.append(href(target, page))
    return links


def audio_folder(page: Path) -> Path:
    return page.with_name(f"{page.stem}_audio")


def _missing(clips: Sequence[Clip]) -> list[str]:
    return [str(path) for path in dict.fromkeys(clip.path for clip in clips) if not path.is_file()]


_CLIP_SCORES = ("spider_fl", "spider", "cider_d", "fense", "meteor", "rouge_l", "sound_f1", "bleu_1")
_MOST_COLUMNS = 4

type Lists = Sequence[Sequence[Hypothesis]]  # each clip's candidates, best first


@dataclass(frozen=True)
class Baseline:
    """A second system on the same clips."""

    lists: Lists
    scores: Record
    differences: Mapping[str, Difference]  # the first system's score less this one's, by metric


def write_report(
    path: Path,
    title: str,
    clips: Sequence[Clip],
    lists: Lists,
    scores: Record,
    departures: Sequence[str],
    curves: Path | None,
    *,
    audio: bool = True,
    notes_heading: str = "Departures from the paper",
    baseline: Baseline | None = None,
    copy_audio: bool = False,
) -> None:
    """`departures` are listed under `notes_heading`. Without `audio`, the clips' paths are not looked at."""
    systems = [(lists, scores), *([(baseline.lists, baseline.scores)] if baseline else [])]
    metrics = [name for name in _CLIP_SCORES if all(record.get(name) is not None for _, record in systems)]
    metrics = metrics if baseline else metrics[:_MOST_COLUMNS]
    links = (copied_audio if copy_audio else linked_audio)(clips, path) if audio else [None] * len(clips)
    cider = CiderD([clip.captions for clip in clips]) if len(clips) > 1 else None
    captions = [nbest[0].text for own, _ in systems for nbest in own]
    vocabulary = Vocabulary([*(text for clip in clips for text in clip.captions), *captions])

    def system(own: Lists, record: Record) -> Record:
        scorers = list(dict.fromkeys(name for nbest in own for found in nbest for name in found.scores))
        results = [
            {
                "scores": [record["per_clip"][clip.name][name] for name in metrics],
                "candidates": _candidates(nbest, scorers, cider, clip.captions),
                **asdict(vocabulary.errors(nbest[0].text, clip.captions)),
            }
            for clip, nbest in zip(clips, own, strict=True)
        ]
        return {"scorers": scorers, "results": results}

    data = {
        "metrics": [label(name) for name in metrics],
        "clips": [
            {"name": clip.name, "audio": link, "references": clip.captions}
            for clip, link in zip(clips, links, strict=True)
        ],
        "systems": [system(*pair) for pair in systems],
    }
    environment = Environment(loader=PackageLoader("espnet2_aac.reports"), autoescape=True)
    page = environment.get_template("report.html").render(
        title=title,
        totals=_totals(scores, baseline),
        data=data,
        audio=audio,
        unplayable=links.count(None),
        notes=departures,
        notes_heading=notes_heading,
        curves=href(curves, path) if curves else None,
    )
    write_text(path, page)


def _candidates(
    nbest: Sequence[Hypothesis], scorers: Sequence[str], cider: CiderD | None, references: Sequence[str]
) -> list[list[object]]:
    """Lists, since 50,000 records would repeat their keys: text, fluent, count, CIDEr-D, score, the scorers'."""
    qualities = cider.scores((found.text for found in nbest), references) if cider else [None] * len(nbest)
    return [
        [found.text, found.fluent, found.count]
        + [value and round(value, 5) for value in (quality, found.score, *map(found.scores.get, scorers))]
        for found, quality in zip(nbest, qualities, strict=True)
    ]


def _totals(scores: Record, baseline: Baseline | None) -> list[tuple[str, str, str]]:
    """Each metric's label, a figure, and a remark on it."""
    if baseline is None:
        return [(label(n), shown(n, scores[n]), span(n, *ends)) for n, ends in scores["confidence_intervals"].items()]
    return [
        (
            f"{label(name)}: {shown(name, scores[name])} against {shown(name, baseline.scores[name])}",
            shown(name, change.value, "+"),
            span(name, change.low, change.high, "+"),
        )
        for name, change in baseline.differences.items()
    ]
