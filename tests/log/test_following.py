import os
import shutil
from pathlib import Path

import pytest

from flwr_nmi import LogError
from flwr_nmi.log import following
from flwr_nmi.log.contents import Log
from tests.support import SAMPLE_LOG

HEADER, *ROUNDS = SAMPLE_LOG.read_text().splitlines(keepends=True)
LOG = Path("logs/nmi-1.jsonl")


class FinishedError(Exception):
    pass


def write(*rounds, log=LOG):
    log.parent.mkdir(exist_ok=True)
    with log.open("a") as file:
        file.writelines([HEADER] * (not file.tell()) + [ROUNDS[number - 1] for number in rounds])


def followed(monkeypatch, path, *events):
    """The rounds that are shown, if one of `events` happens during each wait."""
    steps = [*events, *[lambda: None] * 3]
    shown = []

    def wait(_):
        if not steps:
            raise FinishedError
        steps.pop(0)()

    def watch():
        for news in following.follow(Path(path)):
            shown.extend(r.round for r in (news.rounds if isinstance(news, Log) else [news]))

    monkeypatch.setattr(following.time, "sleep", wait)
    with pytest.raises(FinishedError):
        watch()
    return shown


@pytest.mark.parametrize("path", ["logs", LOG])
def test_a_log_that_does_not_exist_yet(monkeypatch, path):
    events = LOG.parent.mkdir, LOG.touch, write, lambda: write(1), lambda: write(2)
    assert followed(monkeypatch, path, *events) == [1, 2]


@pytest.mark.parametrize("path", ["logs", LOG])
@pytest.mark.parametrize("pauses", [True, False])
@pytest.mark.parametrize(
    "tidy",
    [
        LOG.unlink,
        lambda: LOG.rename("archive.jsonl"),
        lambda: LOG.write_text(""),
        lambda: shutil.rmtree("logs"),
    ],
)
def test_a_log_that_is_moved_or_emptied(monkeypatch, path, pauses, tidy):
    write(1, 2)
    events = [tidy, lambda: write(3)] if pauses else [lambda: (tidy(), write(3))]
    assert followed(monkeypatch, path, *events, lambda: write(4)) == [1, 2, 3, 4]


def test_a_new_run_in_the_folder(monkeypatch):
    write(1, 2)
    os.utime(LOG, (0, 0))
    newer = LOG.with_name("nmi-2.jsonl")
    events = lambda: write(log=newer), lambda: write(1, log=newer), lambda: write(2, log=newer)
    assert followed(monkeypatch, "logs", *events) == [1, 2, 1, 2]


def test_a_file_that_is_no_log_is_an_error():
    Path("notes").write_text("notes\n")
    with pytest.raises(LogError, match="not a flwr-nmi log"):
        next(following.follow(Path("notes")))
