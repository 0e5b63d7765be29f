"""`nbest.jsonl` and `ranked.jsonl`: a clip a line, with its candidates."""

from dataclasses import asdict
from pathlib import Path

from espnet2_aac.decode.hypothesis import Hypothesis, NBest
from espnet2_aac.fileio import formats
from espnet2_aac.fileio.formats import Record


def nbest_record(clip_id: str, nbest: NBest) -> Record:
    candidates = [asdict(hypothesis) for hypothesis in nbest.hypotheses]
    return {"id": clip_id, "candidates": candidates, "audio_embedding": nbest.audio_embedding}


def read_nbest(path: Path) -> dict[str, NBest]:
    return {
        record["id"]: NBest(
            tuple(Hypothesis(**candidate) for candidate in record["candidates"]),
            record["audio_embedding"] and tuple(record["audio_embedding"]),
        )
        for record in formats.load_lines("nbest", path)
    }
