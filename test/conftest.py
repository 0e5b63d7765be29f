import gc
import logging
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from espnet2_aac.bin.main import main
from espnet2_aac.errors import AacError
from espnet2_aac.pretrained import hub_layouts
from espnet2_aac.pretrained.hub import fetch
from test.reports.runs import Runs
from test.support import tiny
from test.support.servers import ChatServer, serve
from test.support.work import Work

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
gc.set_threshold(100_000)
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser()))


@pytest.fixture(scope="session", autouse=True)
def empty_user_cache(tmp_path_factory):
    """Whatever this machine has cached, a test sees FENSE's detector only if it asks for the small one."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("user_cache"))
    os.environ["FENSE_DATA"] = str(tmp_path_factory.mktemp("no_fense"))


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("AAC_TEST_DATA", tiny.ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"needs the reference data, which AAC_TEST_DATA names ({folder} does not exist)")
    return folder.resolve()


@pytest.fixture(scope="session", params=["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def device(request):
    torch.backends.cudnn.allow_tf32 = False
    return request.param


def _from_hub(source, layout):
    """A real model's folder. The test is skipped only if the hub does not give it; a fault of ours fails."""
    try:
        return str(fetch(source, layout))
    except AacError as error:
        if not type(error.__cause__).__module__.startswith(("huggingface_hub", "httpx")):
            raise
        pytest.skip(f"needs {source} from the Hugging Face hub ({type(error.__cause__).__name__})")


@pytest.fixture(scope="session")
def bart_tokenizer():
    return _from_hub("facebook/bart-base", hub_layouts.tokenizer)


@pytest.fixture(scope="session")
def minilm():
    return _from_hub(tiny.MINILM, hub_layouts.sentence_model)


@pytest.fixture(scope="session")
def whisper_tiny():
    return _from_hub("openai/whisper-tiny", hub_layouts.audio_model)


@pytest.fixture(scope="session")
def t5_small():
    return _from_hub("google-t5/t5-small", hub_layouts.text_model)


@pytest.fixture(scope="session")
def hub_models(bart_tokenizer, minilm):
    """What the CPU recipes load, fetched once so that they can run offline."""


@pytest.fixture(scope="session")
def detector_file(tmp_path_factory):
    return tiny.write_detector(tmp_path_factory.mktemp("fense"))


@pytest.fixture
def detector(detector_file, monkeypatch):
    """A detector that calls a caption disfluent if it has the word zzz, where the published one would lie."""
    monkeypatch.setenv("FENSE_DATA", str(detector_file.parent))


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A tiny experiment, through stage 13. Read it only; `work` is a copy to change."""
    work = Work.create(tmp_path_factory.mktemp("finished"), tmp_path_factory.mktemp("configs"))
    work.run(last="pack")
    return work


@pytest.fixture
def work(finished, tmp_path):
    copy = finished.copy_to(tmp_path / "my work, (1)")
    copy.run(last="dump_mixup_features")  # which writes the dumps' tables of absolute paths again
    return copy


@pytest.fixture
def chat(monkeypatch):
    with serve(server := ChatServer()) as address:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{address}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-0123456789")
        yield server


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """`espnet2-aac` in this process."""

    def run(*words, succeeds=True):
        capsys.readouterr()
        try:
            main([str(word) for word in words])
            status = 0
        except SystemExit as exit:
            status = exit.code
        outcome = Outcome(status, *capsys.readouterr())
        assert (status == 0) == succeeds, outcome
        return outcome

    yield run
    logger = logging.getLogger("espnet2_aac")
    logger.handlers, logger.propagate = [], True
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.fixture
def warnings(monkeypatch):
    """The messages that are logged during the test."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("espnet2_aac"), "handlers", [handler])
    return messages


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("AAC_JAVA", "no-such-java")
    return Runs(tmp_path / "my work")
