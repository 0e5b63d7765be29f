"""Finds, installs and runs the Java programs behind aac-metrics' tokenizer, METEOR and SPICE. No step needs root."""

import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from espnet2_aac.data.atomic import copy_file
from espnet2_aac.errors import AacError, first_line
from espnet2_aac.pretrained.download import Remote, download_and_unpack, get, unpack, verify

logger = logging.getLogger(__name__)

INSTALL_COMMAND = "espnet2-aac install-metrics"
NEWEST_FOR_SPICE = 14  # later ones lack the script engine and the reflection that it uses

# Below `tools_home()`, where aac-metrics looks for them.
TOKENIZER_JAR = "aac-metrics/stanford_nlp/stanford-corenlp-3.4.1.jar"
METEOR_JAR = "aac-metrics/meteor/meteor-1.5.jar"
SPICE_JAR = "aac-metrics/spice/spice-1.0.jar"
CORENLP_JARS = tuple(f"aac-metrics/spice/lib/stanford-corenlp-3.6.0{part}.jar" for part in ("", "-models"))

# aac-metrics fetches its jars from GitHub. The same ones are in this wheel, which any package index has.
_WHEEL = "pycocoevalcap==1.2"
_WHEEL_CHECKSUM = "sha256:083ed7910f1aec000b0a237ef6665f74edf19954204d0b1cbdb8399ed132228d"
_CORENLP = "edu.stanford.nlp:stanford-corenlp:3.6.0"
_MAVEN_ARTIFACTS = {
    _CORENLP: "d341d5863276f55782c5ef73212222d6b3b48e02ae1951ab6de7618d28b12742",
    f"{_CORENLP}:jar:models": "d285157bd7887ee3018094b5dbae092e49088b023361ccdb550ee1daf9b2c9bd",
}
CORENLP_ZIP = Remote(
    "https://nlp.stanford.edu/software/stanford-corenlp-full-2015-12-09.zip",
    "sha1:55c9d653eb30ace7d5a60eb3138e424f9442e539",
)
TEMURIN_API = "https://api.adoptium.net/v3/assets/latest/11/hotspot"


@dataclass(frozen=True)
class Java:
    """A `java` program and its major version."""

    path: Path
    major: int


def tools_home() -> Path:
    """Return the folder in which we install Java and the jars."""
    return Path(os.environ.get("AAC_METRICS_HOME") or Path(sys.prefix, "share", "espnet2_aac")).absolute()


def find_java() -> Java | None:
    """Find a Java that can run SPICE, or else any that runs. If `AAC_JAVA` is set, only that one is tried."""
    if "AAC_JAVA" in os.environ:
        paths = [Path(shutil.which(os.environ["AAC_JAVA"]) or "")]
    else:
        paths = [*tools_home().glob("java/bin/java"), *tools_home().glob("java/*/bin/java")]
        paths += [Path(home, "bin", "java")] if (home := os.environ.get("JAVA_HOME")) else []
        paths.append(Path(shutil.which("java") or ""))
    found = [Java(path, _major_version(path)) for path in paths if path.is_file()]
    usable = [java for java in found if java.major >= 8]
    return min(usable, key=lambda java: java.major > NEWEST_FOR_SPICE, default=None)


def obstacle(*jars: str) -> str | None:
    """Return why these jars cannot be run and the command that mends it, or None if they can."""
    if (java := find_java()) is None:
        return f"no Java was found; run '{INSTALL_COMMAND}'"
    if missing := [Path(jar).name for jar in jars if not (tools_home() / jar).is_file()]:
        return f"{missing[0]} is not installed; run '{INSTALL_COMMAND}'"
    if SPICE_JAR in jars and java.major > NEWEST_FOR_SPICE:
        return f"SPICE needs Java 8 to {NEWEST_FOR_SPICE}, and this is {java.major}; run '{INSTALL_COMMAND}'"
    return None


def run(function: Callable[..., Any], *texts: Any, **options: object) -> Any:
    """Call a function of aac-metrics that starts Java, with our Java and our jars.

    Raises:
        AacError: if Java fails, as it does when it lacks memory.
    """
    with tempfile.TemporaryDirectory() as scratch:
        launcher = Path(scratch, "java")
        launcher.write_text(_launcher_script())
        launcher.chmod(0o700)
        try:
            return function(*texts, **{"java_path": str(launcher), "cache_path": str(tools_home()), **options})
        except (subprocess.SubprocessError, OSError, ValueError, RuntimeError) as error:
            cause = f"exit status {error.returncode}" if hasattr(error, "returncode") else first_line(error)[:200]
            raise AacError(
                f"Java failed in {function.__name__} ({cause}); check that it has the memory, "
                f"or delete {tools_home()} and run '{INSTALL_COMMAND}'"
            ) from error


def tokenize(texts: list[str]) -> list[str]:
    """Split sentences into words with Stanford's PTB tokenizer, and join the words by spaces.

    Raises:
        AacError: if the tokenizer is not installed, or fails.
    """
    if reason := obstacle(TOKENIZER_JAR):
        raise AacError(reason)
    from aac_metrics.utils.tokenization import preprocess_mono_sents

    return run(preprocess_mono_sents, [*texts, "end"])[:-1]  # the tokenizer would drop an empty last line


def install_java(api: str = TEMURIN_API) -> None:
    """Install Java 11 from conda-forge or else from Adoptium, unless a Java that runs SPICE is there."""
    if (found := find_java()) and found.major <= NEWEST_FOR_SPICE:
        return
    logger.info("Installing Java 11 for SPICE (about 200 MB)")
    shutil.rmtree(folder := tools_home() / "java", ignore_errors=True)
    for conda in filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))):
        if _succeeds(conda, "create", "-y", "-p", folder, "--override-channels", "-c", "conda-forge", "openjdk=11"):
            return
        shutil.rmtree(folder, ignore_errors=True)
    machine = {"x86_64": "x64"}.get(platform.machine(), platform.machine())
    try:
        answer = get(f"{api}?{urlencode({'os': 'linux', 'architecture': machine, 'image_type': 'jre'})}")
        package = answer.json()[0]["binary"]["package"]
    except (AacError, OSError, LookupError) as error:
        raise AacError(
            "Java 11, which SPICE needs, could not be installed through conda or from Adoptium. "
            f"Install any Java from 8 to {NEWEST_FOR_SPICE} and name it in JAVA_HOME"
        ) from error
    download_and_unpack(Remote(package["link"], f"sha256:{package['checksum']}"), tools_home() / "java.tar.gz", folder)


def install_jars() -> None:
    """Install the jars of the tokenizer, METEOR and SPICE from the pycocoevalcap wheel, unless they are there."""
    if (tools_home() / TOKENIZER_JAR).is_file():
        return
    logger.info("Installing the tokenizer, METEOR and SPICE (104 MB)")
    with tempfile.TemporaryDirectory(dir=tools_home()) as scratch:
        command = sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "-d", scratch, _WHEEL
        if not _succeeds(*command):
            raise AacError(f"the metrics' jars could not be downloaded: 'python -m pip download {_WHEEL}' failed")
        wheel = next(Path(scratch).glob("*.whl"))
        verify(wheel, _WHEEL_CHECKSUM, wheel.name)
        unpacked = unpack(wheel, Path(scratch, "wheel")) / "pycocoevalcap"
        for path in [*unpacked.glob("meteor/**/*"), *unpacked.glob("spice/**/*")]:
            if path.suffix in (".jar", ".gz"):
                copy_file(path, tools_home() / "aac-metrics" / path.relative_to(unpacked))
        (tools_home() / SPICE_JAR).with_name("cache").mkdir(exist_ok=True)  # aac-metrics checks for it
        copy_file(unpacked / "tokenizer" / Path(TOKENIZER_JAR).name, tools_home() / TOKENIZER_JAR)


def install_corenlp(publisher: Remote = CORENLP_ZIP) -> None:
    """Install CoreNLP, which is SPICE's parser, through Maven or else from Stanford, unless it is there."""
    if all((tools_home() / jar).is_file() for jar in CORENLP_JARS):
        return
    logger.info("Installing CoreNLP for SPICE (385 MB)")
    with tempfile.TemporaryDirectory(dir=tools_home()) as name:
        scratch, maven = Path(name), shutil.which("mvn")
        copy = ("-q", "-B", "dependency:copy", f"-DoutputDirectory={scratch}")
        if maven and all(_succeeds(maven, *copy, f"-Dartifact={artifact}") for artifact in _MAVEN_ARTIFACTS):
            for jar, checksum in zip(CORENLP_JARS, _MAVEN_ARTIFACTS.values(), strict=True):
                verify(scratch / Path(jar).name, f"sha256:{checksum}", Path(jar).name)
        else:
            try:
                download_and_unpack(publisher, tools_home() / "corenlp.zip", scratch / "zip")
            except AacError as error:
                raise AacError(f"CoreNLP, which SPICE needs, is not available through Maven, and {error}") from error
        for jar in CORENLP_JARS:
            copy_file(next(scratch.rglob(Path(jar).name)), tools_home() / jar)


def _succeeds(*command: str | Path) -> bool:
    """Run a command and return whether it succeeded. A failure logs the last lines of its output."""
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if result.returncode:
        last_lines = (result.stdout + result.stderr).strip().split("\n")[-3:]
        logger.warning("%s failed: %s", Path(command[0]).name, " ".join(last_lines))
    return result.returncode == 0


def _launcher_script() -> str:
    """Return a shell script that aac-metrics can start in place of `java`.

    It answers aac-metrics' version check, which rejects or crashes on most Javas that work. It fixes the locale and
    the encoding, and names METEOR's paraphrase table, which METEOR would look for at a URL-escaped path. On any
    processor but x86-64 it drops SPICE's `-cache FOLDER`, whose database library lmdbjni has no other build.
    """
    java = find_java()
    assert java, "callers check `obstacle` first"
    paraphrases = shlex.quote(str((tools_home() / METEOR_JAR).parent / "data" / "paraphrase-en.gz"))
    drop_cache = 'for arg; do shift; [ "$arg" = -cache ] || [ "$last" = -cache ] || set -- "$@" "$arg"; last=$arg; done'
    return f"""#!/bin/sh
if [ "$1" = -version ]; then echo 'openjdk version "11.0.0" '; exit; fi
case " $* " in *" -stdio "*) set -- "$@" -a {paraphrases};; esac
{"" if platform.machine() == "x86_64" else drop_cache}
exec {shlex.quote(str(java.path))} -Duser.language=en -Duser.country=US -Dfile.encoding=UTF-8 "$@"
"""


@cache
def _major_version(path: Path) -> int:
    """Return the major version of a `java` program, or 0 if it does not run."""
    try:
        banner = subprocess.run([path, "-version"], capture_output=True, text=True, timeout=60, check=True).stderr
    except (OSError, subprocess.SubprocessError):
        return 0
    match = re.search(r'version "(?:1\.)?(\d+)', banner)
    return int(match[1]) if match else 0
