import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.views import synthetic_log
from flwr_nmi.cli import main
from flwr_nmi.log.reader import load_log
from flwr_nmi.views.html import watching
from tests.support import SAMPLE_LOG

COMMAND = [sys.executable, "-m", "flwr_nmi"]
TEXT = SAMPLE_LOG.read_bytes()


@pytest.mark.parametrize("command", ["show", "check", "export", "report"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"round,nmi\n1,0.5\n", "not a flwr-nmi log"),
        (bytes(range(128, 256)), "not a flwr-nmi log"),
        (TEXT.replace(b'"version":1', b'"version":99'), "upgrade flwr-nmi"),
    ],
    ids=["missing", "empty", "csv", "binary", "newer"],
)
def test_a_bad_file_gets_one_sentence(capsys, command, content, message):
    if content is not None:
        Path("log").write_bytes(content)
    assert main([command, "log"]) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "log", "--client", "clinic-z"], "closest: clinic-"),
        (["show", "log", "--round", "99"], "rounds 1 to 6"),
        (["report", "log", "-o", "log"], "take the place of a log"),
        (["report", "log", "-o", "log/report.html"], "cannot write"),
    ],
)
def test_a_bad_option_gets_a_remedy_and_costs_no_log(capsys, arguments, message):
    Path("log").write_bytes(TEXT)
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
    assert Path("log").read_bytes() == TEXT


@pytest.mark.parametrize("command", ["show", "export", "report"])
def test_a_run_killed_in_its_first_round_gets_a_warning(capsys, command):
    Path("log").write_bytes(TEXT[: TEXT.index(b"\n") + 20])
    assert main([command, "log"]) == 0
    assert "line 2 of log is unfinished" in capsys.readouterr().err


def test_reading_a_log_imports_nothing_heavy():
    script = (
        f"import sys; from flwr_nmi.cli import main; main(['show', {str(SAMPLE_LOG)!r}]); "
        "sys.exit(' '.join({'torch', 'flwr', 'sklearn', 'numpy'} & sys.modules.keys()) or 0)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_follow_prints_rounds_as_they_finish():
    cut = TEXT.index(b'{"round":5') + 40
    Path("log").write_bytes(TEXT[:cut])
    # A shell may have started the tests with Ctrl-C ignored, which children would inherit.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(
        [*COMMAND, "show", "log", "--follow"], stdout=subprocess.PIPE
    ) as follower:
        try:
            assert any(line.startswith(b"Log:") for line in follower.stdout)
            with Path("log").open("ab") as file:
                file.write(TEXT[cut:])
            assert any(b"clinic-b changed" in line for line in follower.stdout)
        finally:
            follower.send_signal(signal.SIGINT)
            signal.signal(signal.SIGINT, before)
        follower.stdout.read()
    assert follower.returncode == 0


def test_a_closed_pipe_is_no_error():
    log = synthetic_log(Path("logs"), 200, 10)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "export", log], **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0


def test_watch_rewrites_the_report_after_each_round():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen([*COMMAND, "report", "log", "--watch", "-o", "live.html"]) as watcher:
        try:
            for text, words in (
                (TEXT[: TEXT.index(b'{"round":4')], "Healthy"),
                (TEXT, "Needs att"),
            ):
                Path("new").write_bytes(text)
                Path("new").replace("log")
                deadline = time.monotonic() + 60
                while not (
                    Path("live.html.js").exists() and words in Path("live.html").read_text()
                ):
                    assert time.monotonic() < deadline
                    time.sleep(0.1)
        finally:
            watcher.send_signal(signal.SIGINT)
            signal.signal(signal.SIGINT, before)
    assert watcher.returncode == 0


def test_a_clients_page_has_a_default_name_of_its_own():
    for options in (["--client", "clinic-a"], ["--client", "clinic-b"], []):
        assert main(["report", str(SAMPLE_LOG), *options]) == 0
    pages = {path.name: "clinic-c" in path.read_text() for path in Path().glob("*.html")}
    assert pages == {
        "nmi-client-clinic-a.html": False,
        "nmi-client-clinic-b.html": False,
        "nmi-report.html": True,
    }


def test_on_windows_a_watched_report_waits_for_a_reader_that_holds_it_open(monkeypatch):
    refusals = [PermissionError(13, "Access is denied")]
    replace = Path.replace

    def replace_once_closed(file, target):
        if refusals:
            raise refusals.pop()
        return replace(file, target)

    monkeypatch.setattr(Path, "replace", replace_once_closed)
    monkeypatch.setattr(watching, "sys", SimpleNamespace(platform="win32"))
    watching.WatchedReport(Path("report.html")).write([load_log(SAMPLE_LOG)])
    assert (refusals, "clinic-a" in Path("report.html").read_text()) == ([], True)
