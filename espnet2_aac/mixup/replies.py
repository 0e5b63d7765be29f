"""From an LLM's reply to a caption, or to the reason why it is none."""

import re
from dataclasses import dataclass

from espnet2_aac.data.captions import MAX_CAPTION_CHARACTERS, normalize_caption

MAX_WORDS = 25
_MIN_WORDS = 3

_THINKING = re.compile(r"\A.*</(think|thinking|reasoning)>", re.DOTALL | re.IGNORECASE)
_OPEN_THINKING = re.compile(r"<(think|thinking|reasoning)>", re.IGNORECASE)
_LABEL = re.compile(
    r"\A(?:(?:sure|certainly|okay|ok|of course|here)\b[^:\n]{0,120}"
    r"|(?:[a-z-]+ ){0,3}(?:caption|mix|mix-?up|answer|output|generation|result|response|description|sentence))"
    r"\s*(?:\([^)\n]{0,30}\))?\s*:\s*",
    re.IGNORECASE,
)
_WORD_COUNT = re.compile(r"\s*[(\[](?:\d+ words|word count:? \d+)[)\]]\.?\Z", re.IGNORECASE)
_LIST_ITEM = re.compile(
    r"(?:^|[.;!] )(?:[-*•–]|\d+[.)]|(?:audio |caption |clip )+\d+:)\s", re.IGNORECASE | re.MULTILINE
)
_REFUSAL = re.compile(
    r"\b(?:i(?: am|m)? (?:sorry|unable|not able|cannot|cant|wont|apologi[sz]e|dont have|do not have)"
    r"|as an? (?:ai|language model)|please provide)\b|^(?:sorry|unfortunately)\b"
)
# These three count only if the sources do not have the same words, as "a film score plays" does.
_SCORES = re.compile(
    r"(?<![\w.])[01]?\.\d+(?![\d.]*\s?(?:s|secs?|seconds?|k?hz)\b)|\d\s?(?:%|percent\b|/\s?10+\b)"
    r"|\b(?:probabilit(?:y|ies)|confidence|likelihood)\b|\bscores?(?= of \d|\s?[:=])"
)
_ABOUT_THE_TASK = re.compile(r"caption|\blabel(?:s|l?ed)?\b|\b(?:audio|sound) (?:tags?|class(?:es)?)\b|\bthe prompt\b")
_INSTRUCTION = re.compile(
    r"^(?:generate|write|combine|describe)\b|\bthe following (?:two|sounds|audio|descriptions|sentences)\b"
    r"|\b(?:(?:fewer|less|more) than|under|within|in|at most) (?:\d+|twenty ?five) words\b|\bword (?:limit|count)\b"
    r"|\bwithout (?:specifying|mentioning)\b|\bkeep the generation\b"
)
_ECHOED_WORDS = 6  # fewer in a row may be a stock phrase of the prompt's examples
_QUOTES = str.maketrans({"“": '"', "”": '"', "„": '"', "«": '"', "»": '"', "‘": "'", "’": "'", "—": " "})


@dataclass(frozen=True)
class Reply:
    content: str | None
    finish_reason: str | None
    refusal: str | None
    model: str
    usage: dict[str, int]


def clean_reply(content: str) -> str:
    """Without thinking, markdown, a label, a word count and quotation marks. Line breaks stay."""
    text = _THINKING.sub("", content).translate(_QUOTES)
    text = re.sub(r'```\w*\n|\*\*|__|`|"|^#+ ', "", text).strip()
    text = _WORD_COUNT.sub("", _LABEL.sub("", text))
    return re.sub(r"\A(['*_])(.*)\1(\.?)\Z", r"\2\3", text.strip(), flags=re.DOTALL).strip()


def judge_reply(reply: Reply, sources: tuple[str, str], prompt: str = "") -> tuple[str, str | None]:
    """The cleaned caption, and the reason to reject it, if there is one. Fluency is judged elsewhere."""
    text = clean_reply(reply.content or "")
    caption, plain = " ".join(text.split()), normalize_caption(text)
    plain_sources = [normalize_caption(source) for source in sources]
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    several_lines = any(not line[0].islower() for line in lines[1:]) or any(line[-1] in ".!?" for line in lines[:-1])
    known, echoed = " ".join(plain_sources), _runs(plain) & _runs(normalize_caption(prompt))
    problems = {
        "refusal": reply.refusal or reply.finish_reason == "content_filter" or _REFUSAL.search(plain),
        "cut off": reply.finish_reason == "length" or _OPEN_THINKING.search(text),
        "empty": len(plain.split()) < _MIN_WORDS,
        "list": several_lines or _LIST_ITEM.search(text),
        "too long": len(plain.split()) > MAX_WORDS or len(caption) > MAX_CAPTION_CHARACTERS,
        "copy of a source": plain in plain_sources,
        "scores": _is_new(_SCORES, caption.lower(), " ".join(sources).lower()),
        "about the task": _is_new(_ABOUT_THE_TASK, plain, known),
        "piece of the prompt": _is_new(_INSTRUCTION, plain, known) or echoed - _runs(known),
    }
    return caption, next((reason for reason, found in problems.items() if found), None)


def _is_new(pattern: re.Pattern[str], text: str, sources: str) -> bool:
    return any(match[0] not in sources for match in pattern.finditer(text))


def _runs(text: str) -> set[tuple[str, ...]]:
    words = text.split()
    return {tuple(words[start : start + _ECHOED_WORDS]) for start in range(len(words) - _ECHOED_WORDS + 1)}
