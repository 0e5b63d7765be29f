"""Converts a work folder of format 1 or 2 on disk, so that nothing in it has to be dumped or trained again.

Each conversion recognises its own old files, and so runs once and may be interrupted. Some need only the files
(`pending_conversions`). The others need today's keys, and get them from the run that uses the folder.
"""

import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from inspect import getsourcefile
from pathlib import Path
from typing import Any

from espnet2_aac.audio.clips import read_clip
from espnet2_aac.cache.keys import code_digest, digest, file_digest, names_local_path
from espnet2_aac.cache.shards import ShardedResult
from espnet2_aac.cache.stamps import STAMP_FILE, Stamp, is_whole_zip
from espnet2_aac.config import Conf, read_yaml
from espnet2_aac.config.model import streams_of
from espnet2_aac.config.training import CONFIG_KEYS, InitParam, TrainConfig
from espnet2_aac.corpora import scenes, synth
from espnet2_aac.data import formats
from espnet2_aac.data.atomic import write_json
from espnet2_aac.data.captions import read_candidates
from espnet2_aac.data.formats import Record
from espnet2_aac.encoders import ENCODERS
from espnet2_aac.errors import AacError
from espnet2_aac.migrations import read_ranked
from espnet2_aac.registry import Registry

logger = logging.getLogger(__name__)

_CUT_SHORT_SECONDS = 0.2  # decoders differ by less at the two ends of a file
_MODEL_FILES = ("model.json", "encoder.safetensors", "tokenizer.json")
_UNCHANGED_INPUTS = ("tokenizer", "data", "start")  # of training: their digests are computed as they always were
# The files of each step whose stamp of format 1 can stay. It had no checksums.
_FILES_OF_STEPS = {
    "model_check": (),
    "mixups": ("mixups.jsonl", "captions", "notes", "source_set"),
    "captions": ("captions.csv", "ranked.jsonl", "rerank.json"),
    "scores": ("scores.json", "report.html"),
    "import": (*_MODEL_FILES, "model.safetensors"),
    "pack": ("model.zip",),
    "ablation": ("ABLATION.md", "ablation.png"),
    "scenes": ("wav.scp", "captions", "sounds"),
}


def pending_conversions(root: Path) -> Iterator[Callable[[], None]]:
    """Yield each conversion that the work folder `root` still needs and that depends on no run's settings."""
    for pattern in "data/*", "exp/*", "exp/*/imported", "exp/*/decode/*/*":
        for path in root.glob(f"{pattern}/{STAMP_FILE}"):
            if _version(path) == 1:
                yield partial(_add_checksums, path)
    yield from (partial(_link_import, path) for path in root.glob("exp/*/imported") if not path.is_symlink())
    for path in root.glob("downloads/models/*/component.json"):
        if not path.with_name(STAMP_FILE).exists() and formats.load_if_whole("component", path):
            yield partial(_stamp_component, path)
    for path in root.glob("dump/embeddings/*/*.json"):
        if formats.load_if_whole("embeddings", path) and path.name != STAMP_FILE:
            yield partial(_embeddings_to_shard, path)
    for path in root.glob("exp/*/*/settings.json"):
        if _version(path) == 1:
            yield partial(_split_training_record, path)
    for path in root.glob("data/*/sounds"):
        with suppress(AacError):  # ESC-10 may not be here
            yield from _scenes_without_their_place(root, path.parent)


def rekey_component(root: Path, part: Any) -> dict[str, str]:
    """Rename what is stored under a pretrained part's old key, and return today's digests by the old ones.

    Up to format 2, a key covered the bytes of a plug-in's file, and the size and time of each local file.
    """
    old_key = digest(part.component, _old_signature(part.conf), _old_code_digest(part.registry, part.component))
    renamed, key, folder = {old_key: part.key}, part.key, part.folder
    if _rename(folder.with_name(f"{part.name}-{old_key}"), folder):
        _stamp_component(folder / "component.json")
    for dump in root.glob(f"dump/embeddings/*-{old_key}*"):
        _rename(dump, dump.with_name(dump.name.replace(old_key, key)))
    if part.name == "decoder" and (record := formats.load_if_whole("component", folder / "component.json")):
        renamed[digest(old_key, record)] = digest(key, record)
    return renamed


def rekey_features(root: Path, card: Any, encoder_id: str) -> dict[str, str]:
    """Rename the feature dumps of an encoder's card as `rekey_component` renames the rest."""
    streams = streams_of(card.name, card.conf)
    old_id = digest(card.digest, *(_old_code_digest(ENCODERS, stream.encoder) for stream in streams))
    for bits in 8, 16, 32:
        for dump in root.glob(f"dump/feats/*-{digest(old_id, bits)}*"):
            _rename(dump, dump.with_name(dump.name.replace(digest(old_id, bits), digest(encoder_id, bits))))
    return {old_id: encoder_id}


def has_old_training(folder: Path) -> bool:
    """Tell whether a phase of training has yet to go through `rekey_training`."""
    return _version(folder / "settings.json") in (1, 2)


def renamed_inputs(
    components: Iterable[tuple[Registry, str, Conf]], models: Mapping[str, tuple[Path, str]], parts: Sequence[InitParam]
) -> dict[str, str]:
    """Return today's digests of a phase's plug-ins and starting models, by the digests that they had up to format 2.

    Args:
        components: the registry, name and settings of each.
        models: the file and today's digest of each model that the phase starts from. The old one was the file's.
        parts: the entries of `init_param`.
    """
    renamed = {_old_code_digest(kind, name) or "": code_digest(kind, name) or "" for kind, name, _ in components}
    old = {source: file_digest(path) for source, (path, _) in models.items()}
    new = {source: today for source, (_, today) in models.items()}
    before, after = (digest([(by[p.model], p.source, p.target, p.excluded) for p in parts]) for by in (old, new))
    return renamed | {old[source]: new[source] for source in models} | {before: after}


def rekey_training(folder: Path, renamed: Mapping[str, str], input_files: Mapping[str, str]) -> None:
    """Give the record of a phase of training today's digests of its inputs, and stamp the phase if it has finished.

    A run that has other inputs cannot tell their new digests, so it leaves the phase to one that has the same.
    """
    record = formats.load("training", folder / "settings.json")
    known = {None, *renamed, *renamed.values()}
    if any(old not in known for name, old in record["inputs"].items() if name not in _UNCHANGED_INPUTS):
        return
    inputs = {name: renamed.get(value, value) for name, value in record["inputs"].items()}
    summary = formats.load_if_whole("training", folder / "summary.json")
    guard = formats.load_if_whole("fingerprint", folder / STAMP_FILE)
    is_whole = not guard or Stamp(folder, "model_files", "", _MODEL_FILES).is_current()
    if summary and is_whole:
        key = digest(summary["max_epoch"], inputs.get("start"))
        Stamp(folder, "training", key, ("summary.json", *_MODEL_FILES)).write()
    formats.save("training", folder / "settings.json", record | {"inputs": inputs, "files": dict(input_files)})


def options_of_old_phase(folder: Path) -> dict[str, Any]:
    """Return what is known of the options that trained a phase. Up to format 2, that is only its config."""
    if not (path := folder / "train.yaml").exists():
        return {}
    conf = {key: value for key, value in read_yaml(path).items() if key in CONFIG_KEYS}
    return {folder.name: TrainConfig.from_conf(conf, str(path))}


def has_old_shards(root: Path) -> bool:
    """Tell whether the dumps of this work folder have shards of format 1, for `adopt_shards` to convert."""
    return any(_version(path) == 1 for path in root.glob("dump/*/*/*/shards/*.jsonl"))


def adopt_shards(root: Path, result: ShardedResult[Any]) -> None:
    """Give today's keys to the records in a result's old shards, where those were made from the same inputs."""
    for path in sorted((result.pool / "shards").glob("*.jsonl")):
        with suppress(formats.Damaged, KeyError):  # a damaged shard, or one of other items, stays unused
            records = list(formats.load_lines("shard", path))
            if records and "key" not in records[0]:
                _adopt_unkeyed(root, result, path, records)
            elif records and result.name == "nbest":
                _adopt_decoding(result, path, records)


def _adopt_unkeyed(root: Path, result: ShardedResult[Any], path: Path, records: list[Record]) -> None:
    """Convert a shard of format 1. Its records had no keys, and its name was the digest of all its items together."""
    known = [result.items[record["id"]] for record in records if record["id"] in result.items]
    keys = _keys_if_named_after(path.stem, result, known)
    if hasattr(result, "remarks"):  # recorded audio, whose samples may be kept even if its files were touched
        pairs = zip(records, keys or [""] * len(records), strict=True)
        keys = [key if key and not _was_cut_short(result, record) else "" for record, key in pairs]
    elif not keys and all(hasattr(item, "digest") for item in known):
        earlier = _digests_of_cut_clips(root, result.folder.name)
        items = [replace(item, digest=earlier.get((item.id, item.sample_rate), item.digest)) for item in known]
        keys = _keys_if_named_after(path.stem, result, items)
    if keys:
        _save_with_keys(result, path, records, keys)


def _keys_if_named_after(name: str, result: ShardedResult[Any], items: Sequence[Any]) -> list[str]:
    """Return each item's key, if `name` is the digest of all the items together, or else nothing."""
    if result.name == "nbest" and _old_decoding_key(result, items) == name:
        return [digest(result.identify([item])) for item in items]
    for rank, identity in enumerate(result.identities(items)):
        if digest(identity) == name:
            return [digest(result.identities([item])[rank]) for item in items]
    return []


def _was_cut_short(result: Any, record: Record) -> bool:
    """Tell whether the first release stopped reading a compressed file early, as its library sometimes did."""
    clip = result.items[record["id"]]
    with clip.path.open("rb") as stream:
        if os.path.isabs(record["path"]) or stream.read(4) in (b"RIFF", b"fLaC"):
            return False
    with suppress(AacError):
        samples = len(read_clip(clip, result.sample_rate).wave)
        if samples > record["samples"] + _CUT_SHORT_SECONDS * result.sample_rate:
            logger.warning("%s had been dumped cut short, and is now read to its end", clip.path)
            return True
    return False


def _digests_of_cut_clips(root: Path, set_name: str) -> dict[tuple[str, int], str]:
    """Return, by id and sample rate, the digests that clips had in format 1 and no longer have."""
    return {
        (record["id"], int(path.parents[2].name)): record.get("former_digest") or record["digest"]
        for path in root.glob(f"dump/raw/*/{set_name}/shards/*.jsonl")
        for record in formats.load_lines("shard", path)
        if "former_digest" in record or not record.get("key")
    }


def _adopt_decoding(result: ShardedResult[Any], path: Path, records: list[Record]) -> None:
    """Convert a decoding's shard of format 2, if its model has another key today."""
    items = [result.items[record["id"]] for record in records]
    keys = [digest(result.identify([item])) for item in items]
    stored = [record["key"] for record in records]
    if stored != keys and stored == [_old_decoding_key(result, [item]) for item in items]:
        _save_with_keys(result, path, records, keys)


def _old_decoding_key(decoding: Any, items: Sequence[Any]) -> str:
    """Return the key of these clips' lists up to format 2. It covered an imported zip's bytes, and no plug-in."""
    members = [
        model.digest if model.phase else Stamp(model.weights.parent, "import", "").stored_key()
        for model in decoding.source.models
    ]
    return digest((digest(members) if len(members) > 1 else members[0], *decoding.identify(items)[1:]))


def _save_with_keys(result: ShardedResult[Any], path: Path, records: list[Record], keys: list[str]) -> None:
    """Store an old shard's records again with these keys. A shard without a payload is also renamed after them."""
    name = digest(keys) if result.payload_suffix is None else path.stem
    result.save_shard(name, [record | {"key": key} for record, key in zip(records, keys, strict=True)])
    if name != path.stem:
        path.unlink()


def _add_checksums(path: Path) -> None:
    """Convert a `fingerprint.json` of format 1, taking the files as they are unless they show an edit."""
    folder, stored = path.parent, formats.load("fingerprint", path)["steps"]
    steps = {step: key for step, key in stored.items() if step in _FILES_OF_STEPS}
    if "model_check" in steps:  # its key has since come to cover the sets that may have bad clips
        steps["model_check"] = digest(steps["model_check"], [])
    files = {
        step: {name: file_digest(folder / name) for name in _FILES_OF_STEPS[step] if _is_as_written(folder / name)}
        for step in steps
    }
    formats.save("fingerprint", path, {"steps": steps, "files": files})


def _is_as_written(path: Path) -> bool:
    """Tell whether a file without a checksum exists and shows no sign of an edit or of damage."""
    if path.name != "captions.csv":
        return path.is_file() and (path.suffix != ".zip" or is_whole_zip(path))
    with suppress(AacError, OSError):
        best = [nbest.hypotheses[0].text for nbest in read_ranked(path.with_name("ranked.jsonl")).values()]
        return best == [row.captions[0] for row in read_candidates(path)]
    return False


def _link_import(path: Path) -> None:
    """Name an imported model's folder after its key, and leave a link. Up to format 2, a tag had one such folder."""
    folder = path.with_name(f"imported-{Stamp(path, 'import', '').stored_key()}")
    path.rename(tempfile.mkdtemp(prefix=f"{folder.name}.", dir=path.parent) if folder.exists() else folder)
    path.symlink_to(folder.name)


def _stamp_component(path: Path) -> None:
    """Stamp a pretrained part's folder. Up to format 2 it had no stamp, and a tokenizer's record had its checksum."""
    folder, (kind, _, key) = path.parent, path.parent.name.partition("-")
    tokenizer, checksum = folder / "tokenizer.json", formats.load("component", path).get("digest")
    is_damaged = kind == "tokenizer" and not (tokenizer.is_file() and checksum in (None, file_digest(tokenizer)))
    Stamp(folder, "component", "damaged" if is_damaged else key, (path.name,), (tokenizer.name,)).write()


def _embeddings_to_shard(index: Path) -> None:
    """Turn a list of captions and the matrix beside it, as embeddings were stored up to format 2, into a shard."""
    record, matrix = formats.load("embeddings", index), index.parent / "shards" / f"{index.stem}.npy"
    matrix.parent.mkdir(exist_ok=True)
    _rename(index.with_suffix(".npy"), matrix)
    if matrix.exists() and digest(record["texts"]) == index.stem:
        checksum = record.get("digest") or file_digest(matrix)
        rows = enumerate(record["texts"])
        records = ({"id": text, "row": row, "checksum": checksum, "key": digest([text])} for row, text in rows)
        formats.save_lines("shard", matrix.with_suffix(".jsonl"), records)
    index.unlink()


def _split_training_record(path: Path) -> None:
    """Convert a `settings.json` to format 2. Format 1 had settings and inputs in one table, the inputs after `the `."""
    stored = formats.load("training", path)
    inputs = {key.removeprefix("the "): stored.pop(key) for key in list(stored) if key.startswith("the ")}
    write_json(path, {"version": 2, "config": stored, "inputs": inputs})


def _scenes_without_their_place(root: Path, folder: Path) -> Iterator[Callable[[], None]]:
    """Yield the conversion of scenes whose key also covers their folder's path, as it did in format 1."""
    entries = (folder / "wav.scp").read_bytes().splitlines() if (folder / "wav.scp").is_file() else []
    if folder.name in synth.CLIPS and entries:
        inputs = synth.scene_inputs(len(entries))
    elif folder.name in ("esc10_train", "esc10_valid", "esc10_test") and entries:
        from espnet2_aac.corpora import esc10  # late, since it imports the downloader

        corpus = os.environ.get("ESC10", "downloads")
        inputs = esc10.scene_inputs(root / "downloads/esc10" if corpus == "downloads" else Path(corpus), folder.name)
    else:
        return
    stamp, place = scenes.scenes_stamp(folder, inputs), Path(os.fsdecode(entries[0].partition(b" ")[2])).parent.parent
    if stamp.stored_key() in {digest(*inputs, path) for path in (folder.resolve(), place, place.resolve())}:
        yield stamp.write


def _old_code_digest(registry: Registry, name: str) -> str | None:
    """Return the digest of a plug-in's file, as keys covered it up to format 2, or None for a built-in component."""
    source = None if registry.is_built_in(name) else getsourcefile(registry.get_class(name))
    return file_digest(Path(source)) if source else None


def _old_signature(value: Any) -> Any:
    """Return settings as keys covered them up to format 2: with the size and time of each file that they name."""
    if isinstance(value, dict):
        return {key: _old_signature(item) for key, item in value.items()}
    if not names_local_path(value):
        return value
    path = Path(value).expanduser()
    files: Iterable[Path] = filter(Path.is_file, sorted(path.rglob("*"))) if path.is_dir() else [path]
    return [str(value), *((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files))]


def _rename(old: Path, new: Path) -> bool:
    """Rename `old` if it exists and `new` does not, and tell whether that was so."""
    return old.exists() and not new.exists() and bool(old.rename(new))


def _version(path: Path) -> int | None:
    """Return the format version of a JSON file, or of the first line of a JSON Lines file."""
    with suppress(OSError, ValueError, AttributeError), path.open("rb") as stream:
        return json.loads(stream.readline() if path.suffix == ".jsonl" else stream.read()).get("version")
    return None
