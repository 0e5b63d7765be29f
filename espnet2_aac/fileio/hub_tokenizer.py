"""A tokenizer of transformers, which is never a blank one."""

from pathlib import Path
from typing import Any

from espnet2_aac.errors import AacError, first_line


def load_tokenizer(folder: Path, source: object) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise AacError(f"{source}: not a tokenizer ({first_line(error)})") from error
    require_vocabulary(tokenizer, source)
    return tokenizer


def require_vocabulary(tokenizer: Any, source: object) -> None:
    """From a folder with a config and no vocabulary, transformers builds a tokenizer that knows no word."""
    if not any(map(str.isalnum, "".join(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()))):
        raise AacError(f"{source}: its tokenizer has no vocabulary: a file such as tokenizer.json is missing")
