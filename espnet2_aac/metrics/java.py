"""The Java and the jars behind aac-metrics' tokenizer, METEOR and SPICE."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

INSTALL_COMMAND = "espnet2-aac install-metrics"
NEWEST_FOR_SPICE = 14  # later ones lack the script engine and the reflection that it uses

# Below `tools_home()`, where aac-metrics looks for them.
TOKENIZER_JAR = "aac-metrics/stanford_nlp/stanford-corenlp-3.4.1.jar"
METEOR_JAR = "aac-metrics/meteor/meteor-1.5.jar"
SPICE_JAR = "aac-metrics/spice/spice-1.0.jar"
CORENLP_JARS = tuple(f"aac-metrics/spice/lib/stanford-corenlp-3.6.0{part}.jar" for part in ("", "-models"))


@dataclass(frozen=True)
class Java:
    path: Path
    major: int


def tools_home() -> Path:
    return Path(os.environ.get("AAC_METRICS_HOME") or Path(sys.prefix, "share", "espnet2_aac")).absolute()


def find_java() -> Java | None:
    """One that can run SPICE if there is any, else any that runs. `AAC_JAVA` names the only one to try."""
    if "AAC_JAVA" in os.environ:
        paths = [Path(shutil.which(os.environ["AAC_JAVA"]) or "")]
    else:
        paths = [*tools_home().glob("java/bin/java"), *tools_home().glob("java/*/bin/java")]
        paths += [Path(home, "bin", "java")] if (home := os.environ.get("JAVA_HOME")) else []
        paths.append(Path(shutil.which("java") or ""))
    found = None
    for path in filter(Path.is_file, paths):
        if (major := _major_version(path)) >= 8:
            found = found or Java(path, major)
            if major <= NEWEST_FOR_SPICE:
                return Java(path, major)
    return found


def obstacle(java: Java | None, *jars: str) -> str | None:
    """Why these jars cannot be run, and the command that mends it."""
    if java is None:
        return f"no Java was found; run '{INSTALL_COMMAND}'"
    if missing := [Path(jar).name for jar in jars if not (tools_home() / jar).is_file()]:
        return f"{missing[0]} is not installed; run '{INSTALL_COMMAND}'"
    if SPICE_JAR in jars and java.major > NEWEST_FOR_SPICE:
        return f"SPICE needs Java 8 to {NEWEST_FOR_SPICE}, and this is {java.major}; run '{INSTALL_COMMAND}'"
    return None


def write_launcher(java: Java, folder: Path) -> Path:
    """A `java` for aac-metrics, whose version check rejects or crashes on most Javas that work.

    It also fixes the locale and encoding, and names METEOR's paraphrase table, which METEOR would look for
    at a URL-escaped path.
    """
    paraphrases = shlex.quote(str((tools_home() / METEOR_JAR).parent / "data" / "paraphrase-en.gz"))
    launcher = folder / "java"
    launcher.write_text(
        "#!/bin/sh\n"
        """if [ "$1" = -version ]; then echo 'openjdk version "11.0.0" '; exit; fi\n"""
        f"""case " $* " in *" -stdio "*) set -- "$@" -a {paraphrases};; esac\n"""
        f'exec {shlex.quote(str(java.path))} -Duser.language=en -Duser.country=US -Dfile.encoding=UTF-8 "$@"\n'
    )
    launcher.chmod(0o700)
    return launcher


def _major_version(path: Path) -> int:
    try:
        banner = subprocess.run([path, "-version"], capture_output=True, text=True, timeout=60, check=True).stderr
    except (OSError, subprocess.SubprocessError):
        return 0
    match = re.search(r'version "(?:1\.)?(\d+)', banner)
    return int(match[1]) if match else 0
