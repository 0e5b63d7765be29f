import logging

import pytest


@pytest.fixture
def warnings(monkeypatch):
    """The messages that are logged during the test."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("espnet2_aac.fileio"), "handlers", [handler])
    return messages
