"""Tables of file names and captions: wide as Clotho's, long as AudioCaps', or a system's output.

How a caption is normalised, for training, reranking and scoring alike.
"""

import itertools
import logging
import re
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from espnet2_aac.data.audio_files import Excerpt
from espnet2_aac.data.tables import Row, format_csv, read_table, spreadsheet_name, spreadsheet_text
from espnet2_aac.errors import AacError

logger = logging.getLogger(__name__)


MAX_CAPTION_CHARACTERS = 1000  # Clotho's and AudioCaps' longest have under 300

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# Typed as apostrophes, though Unicode has them as an accent and a letter; and the dashes that stand between words.
_LOOKALIKES = str.maketrans({"´": "", "ʼ": "", "—": " ", "―": " "})
_VARIATION_SELECTORS = re.compile("[\ufe00-\ufe0f]")
# Thai, Lao, Myanmar, Khmer, kana and Han
_UNSPACED_SCRIPTS = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{5}")


def normalize_caption(caption: str) -> str:
    """Lower-case, in one Unicode form, with single spaces.

    Punctuation, symbols and invisible characters are deleted, so `walkie-talkie` is one word.
    """
    if caption.isascii():
        return " ".join(caption.lower().translate(_NO_PUNCTUATION).split())
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFC", caption).translate(_LOOKALIKES))
    text = _VARIATION_SELECTORS.sub("", text.translate(_LOOKALIKES))
    kept = "".join(c for c in text if not unicodedata.category(c).startswith(("P", "S", "Cf")))
    return " ".join(unicodedata.normalize("NFKC", kept.lower()).split())


def lack_spaces(captions: Iterable[str]) -> bool:
    """Whether over a tenth are in a script without spaces between words, and were not split into words."""
    found = [bool(_UNSPACED_SCRIPTS.search(caption)) for caption in captions]
    return sum(found) > len(found) / 10


# In order of preference, where a table has several.
_NAME_COLUMNS = ("file_name", "filename", "fname", "file", "audio_file", "audio", "path", "youtube_id", "name", "id")
_REFERENCE_COLUMNS = r"(caption|reference|description|text)s?_?\d*"
_CANDIDATE_COLUMNS = ("caption_predicted", "cands", "candidate", "prediction", "caption", "text")
# What spreadsheets, R, pandas and databases write for no value.
_PLACEHOLDER = re.compile(r"#?n/a|<?na>?|nan|null|#(name\?|ref!|value!)", re.IGNORECASE)
_LETTERS = re.compile(r"[^\W\d_]{2}")


@dataclass(frozen=True)
class Captioned:
    name: str
    captions: tuple[str, ...]
    where: str  # its first row
    excerpt: Excerpt | None = None  # in a table like AudioCaps'


def clean_caption(caption: str, where: str) -> str:
    """On one line, and within the limit."""
    if len(caption) > MAX_CAPTION_CHARACTERS:
        raise AacError(f"{where}: a caption of {len(caption)} characters is over the limit of {MAX_CAPTION_CHARACTERS}")
    return " ".join(caption.split())


def read_references(path: Path, encoding: str | None = None) -> list[Captioned]:
    """Every name with all its captions, from any number of columns and rows. A cell without a word is none."""
    rows = list(
        read_table(
            path,
            lambda columns: bool(_first(_NAME_COLUMNS, columns) and _reference_columns(columns)),
            "the columns file_name and caption (or caption_1, caption_2, ...)",
            encoding,
        )
    )
    if not rows:
        raise AacError(f"{path}: no rows under the header")
    name_column, columns = _first(_NAME_COLUMNS, rows[0].cells), _reference_columns(rows[0].cells)
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:  # a video may have several excerpts
        start = row.cells.get("start_time", "").strip() if name_column == "youtube_id" else ""
        groups[_name(row, name_column), start].append(row)
    excerpts = Counter(name for name, _ in groups)

    references, placeholders = [], []
    for (name, start), group in groups.items():
        captions = []
        for row, column in itertools.product(group, columns):
            if _PLACEHOLDER.fullmatch(caption := clean_caption(row.cells[column], row.where)):
                placeholders.append((row.where, caption))
            elif normalize_caption(caption):
                captions.append(caption)
        if not captions:
            raise AacError(f"{group[0].where}: {name!r} has no caption")
        unique_name = name if excerpts[name] == 1 else f"{name}_{start}"
        references.append(Captioned(unique_name, tuple(captions), group[0].where, _excerpt(group)))
    if placeholders:
        logger.warning("%s: %r is taken for an empty cell (%d such in all)", *placeholders[0], len(placeholders))
    _name_unread_columns(rows, {name_column, "youtube_id", *columns})
    return references


def read_candidates(path: Path, encoding: str | None = None) -> list[Captioned]:
    """A system's output, a row each. A caption may be empty."""
    rows = list(
        read_table(
            path,
            lambda columns: bool(_first(_NAME_COLUMNS, columns) and _first(_CANDIDATE_COLUMNS, columns)),
            "the columns file_name and caption_predicted",
            encoding,
        )
    )
    name, caption = (_first(wanted, rows[0].cells if rows else ()) for wanted in (_NAME_COLUMNS, _CANDIDATE_COLUMNS))
    _name_unread_columns(rows, {name, caption})
    return [Captioned(_name(row, name), (clean_caption(row.cells[caption], row.where),), row.where) for row in rows]


def format_candidates(rows: Iterable[tuple[str, str]], raw: bool = False) -> str:
    """Format a system's captions as DCASE's table, with the columns `file_name` and `caption_predicted`.

    Args:
        rows: A file name and a caption for each clip.
        raw: Keep each cell byte for byte, as a submission must. By default, a cell that a spreadsheet would run as
            a formula is made plain text: a name gets a leading `./`, and a caption a leading `'`.

    Returns:
        The text of the CSV file.
    """
    if not raw:
        rows = [(spreadsheet_name(name), spreadsheet_text(caption)) for name, caption in rows]
    return format_csv([("file_name", "caption_predicted"), *rows])


def _first(wanted: Iterable[str], columns: Iterable[str]) -> str:
    return next((column for column in wanted if column in columns), "")


def _reference_columns(columns: Iterable[str]) -> list[str]:
    matching = sorted(column for column in columns if re.fullmatch(_REFERENCE_COLUMNS, column))
    return [column for column in matching if column.startswith("caption")] or matching


def _name(row: Row, column: str) -> str:
    name = row.cells[column]
    if not name.strip():
        raise AacError(
            f"{row.where}: the file name is empty, in the column {column!r}. "
            "If this line is the rest of the row above, join the two"
        )
    if "\n" in name:
        raise AacError(f"{row.where}: the file name holds a line break")
    return name


def _excerpt(rows: list[Row]) -> Excerpt | None:
    cells = rows[0].cells
    if "youtube_id" not in cells:
        return None
    caption_ids = tuple(row.cells["audiocap_id"].strip() for row in rows if "audiocap_id" in cells)
    return Excerpt(cells["youtube_id"].strip(), cells.get("start_time", "").strip(), caption_ids)


def _name_unread_columns(rows: list[Row], read: set[str]) -> None:
    """One with words may hold captions, or the rest of one whose comma was not quoted."""
    for column in (column for column in (rows[0].cells if rows else ()) if column not in read):
        if row := next((row for row in rows if _LETTERS.search(row.cells[column])), None):
            logger.warning("%s: the column %r is ignored, here with %r", row.where, column, row.cells[column][:60])
