"""A model hub on loopback that serves files by name and lists nothing, and small models to put on it."""

import hashlib
import json
import re
from urllib.parse import unquote

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from test.support import tiny

_FILE = re.compile(r"/(?P<repo>.+?)/resolve/(?P<revision>[^/]+)/(?P<name>[^?]+)")


class Hub:
    """`repos` maps names to folders; a data set's name begins with `datasets/`. `moved` maps old names to new.

    Like some mirrors, it does not say at which commit a file is missing.
    """

    def __init__(self, repos, moved=()):
        self.repos, self.moved = repos, dict(moved)
        self.requests = []  # each one's method and path
        self.fail = lambda method, name: None  # a status to answer with instead
        self.corrupt = set()  # the names of files whose last byte is sent wrong

    @property
    def downloaded(self):
        found = [_FILE.match(path) for method, path in self.requests if method == "GET"]
        return {f"{match['repo']}/{match['name']}" for match in found if match}

    def __call__(self, handler, _):
        self.requests.append((handler.command, path := unquote(handler.path)))
        if not (match := _FILE.match(path)):
            return handler.send(404, b"")
        repo, revision, name = match.groups()
        commit = hashlib.sha1(repo.encode()).hexdigest()
        if status := self.fail(handler.command, name):
            return handler.send(status, b"")
        if repo in self.moved:
            return handler.send(307, b"", {"Location": handler.path.replace(repo, self.moved[repo], 1)})
        if repo not in self.repos:
            return handler.send(401, b"", {"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", commit) or not (file := self.repos[repo] / name).is_file():
            return handler.send(404, b"")
        data = file.read_bytes()
        # The hub names a small file by git's hash of it, and a large one by its SHA-256.
        checksum = hashlib.sha1(b"blob %d\0" % len(data) + data) if name.endswith(".json") else hashlib.sha256(data)
        sent = data[:-1] + bytes([data[-1] ^ 1]) if name in self.corrupt else data
        return handler.send(200, sent, {"X-Repo-Commit": commit, "ETag": f'"{checksum.hexdigest()}"'})


def environment(address, home):
    """The variables of a user whose hub is at `address`, and whose caches are in `home`. None unsets one."""
    unset = "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET", "HF_HUB_CACHE", "HF_HUB_ETAG_TIMEOUT", "HF_TOKEN"
    variables = {"HF_ENDPOINT": address, "HF_HOME": str(home / "hub"), "FENSE_DATA": str(home / "fense")}
    return dict.fromkeys(unset) | variables


def write_tokenizer(folder, words, end_token=False):
    """A token for each word, after BART's four special ones."""
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate([*special, *words])}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    if end_token:
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_instructor(folder, words, size):
    """A random model with INSTRUCTOR's modules, whose vectors have `size` values."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules
    from transformers import T5Config, T5EncoderModel

    torch.manual_seed(0)
    t5 = write_tokenizer(folder.with_name(f"{folder.name}-t5"), words, end_token=True)
    config = T5Config(vocab_size=len(words) + 4, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    T5EncoderModel(config).save_pretrained(t5)
    parts = [modules.Transformer(str(t5)), modules.Pooling(16), modules.Dense(16, size), modules.Normalize()]
    SentenceTransformer(modules=parts, device="cpu").save(str(folder), create_model_card=False)
    return folder


def write_detector(folder):
    """A detector that names its BERT as FENSE's does. Returns its checkpoint, and that BERT's folder."""
    path = tiny.write_detector(folder)
    torch.save(torch.load(path) | {"model_type": "bert-base-uncased"}, path)
    return path, folder / "bert"
