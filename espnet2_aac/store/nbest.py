"""`nbest.jsonl` and `ranked.jsonl`: a clip a line, with its candidates."""

from dataclasses import asdict, replace
from pathlib import Path

from espnet2_aac.decode.hypothesis import Hypothesis, NBest
from espnet2_aac.errors import AacError
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.formats import Record


def nbest_record(clip_id: str, nbest: NBest) -> Record:
    candidates = [{k: v for k, v in asdict(hypothesis).items() if v != {}} for hypothesis in nbest.hypotheses]
    return {"id": clip_id, "candidates": candidates, "audio_embedding": nbest.audio_embedding}


def parse_nbest(record: Record) -> NBest:
    embedding = record["audio_embedding"]
    return NBest(tuple(map(_hypothesis, record["candidates"])), embedding and tuple(embedding))


def read_nbest(path: Path) -> dict[str, NBest]:
    try:
        return {record["id"]: parse_nbest(record) for record in formats.load_lines("ranked", path)}
    except (KeyError, TypeError) as error:
        raise AacError(f"{path}: damaged; delete it and run stages 10 and 11 again") from error


def _hypothesis(record: Record) -> Hypothesis:
    """Version 1 had a field for each of its three scorers, and no table."""
    fields = {"decoder": "log_prob", "encoder": "similarity", "consensus": "consensus"}
    scores = {name: record[key] for name, key in fields.items() if record[key] is not None}
    return replace(Hypothesis(**record), scores=record.get("scores", scores))
