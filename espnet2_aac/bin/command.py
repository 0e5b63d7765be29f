"""Sets up what every command needs: logging, quiet libraries, signals, and errors without tracebacks."""

import argparse
import atexit
import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from espnet2_aac.errors import reporting_errors

gc.set_threshold(100_000)  # here, before a command's imports, which frequent collections would slow down

_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def new_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """Return an argument parser for the command `espnet2-aac NAME`, which accepts no abbreviated options."""
    return argparse.ArgumentParser(prog=f"espnet2-aac {name}", description=description, allow_abbrev=False)


@contextmanager
def command() -> Iterator[None]:
    """Decorate a command's `main`, so that it logs to stderr and ends with one message on an error or a signal."""
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:
        for category in DeprecationWarning, FutureWarning:
            warnings.simplefilter("ignore", category)
    handler, logger = logging.StreamHandler(), logging.getLogger("espnet2_aac")
    handler.setFormatter(_Formatter())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    atexit.register(gc.freeze)  # collecting torch's and transformers' objects at exit would cost seconds
    with reporting_errors():
        try:
            yield
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the reader, such as head, is done
            raise SystemExit(141) from None


class _Formatter(logging.Formatter):
    """Formats a log record as its bare message, with "Warning: " before a warning."""

    def format(self, record: logging.LogRecord) -> str:
        """Return the record's message, with "Warning: " before it if it is a warning or worse."""
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def _interrupt(*_: object) -> None:
    """Handle a signal by raising KeyboardInterrupt, and ignore any later SIGTERM.

    Parent processes pass SIGTERM on too, and a second one must not cut the clean-up short.
    """
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt
