import json
import os
from pathlib import Path

import pytest

import flwr_nmi
from flwr_nmi import DriftMonitor, LogError, Status, read_log
from flwr_nmi.log.format import MAX_LINE
from flwr_nmi.log.reader import open_log
from flwr_nmi.records.serialization import to_data
from tests.support import PUBLIC, SAMPLE_LOG, SAMPLES, is_within, net, observe, one_round

TEXT = SAMPLE_LOG.read_text()
LINES = TEXT.splitlines(keepends=True)
ROUNDS = read_log(SAMPLE_LOG)


def saved(text, encoding="utf-8"):
    Path("run.jsonl").write_bytes(text.encode(encoding))
    return "run.jsonl"


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-2-problems", "format-3"])
def test_every_format_opens_whole(name):
    path = SAMPLES / f"{name}.jsonl"
    stored = []
    for line in map(json.loads, path.read_text().splitlines()[1:]):
        stored.append(line if line.pop("update", None) is None else stored.pop() | line)
    reports = read_log(path)
    for line, report in zip(stored, reports, strict=True):
        assert line.pop("calibrated_band", "") in report.band_reason
        assert line.pop("calibration_reason", "") in report.band_reason
        assert report.band_is_of_features is (name != "format-3")
    assert is_within(stored, [to_data(report) for report in reports])


def test_an_old_log_is_resumed_as_it_is_and_each_line_is_read_by_its_own_version():
    played = one_round(model := net())
    options = {"log_dir": "logs", "resume": True}
    path = DriftMonitor(model, PUBLIC, **options).log_path
    header = json.loads(path.read_text())
    assert (header["version"], header["flwr_nmi_version"]) == (3, flwr_nmi.__version__)
    old = json.dumps(header | {"version": 2}) + '\n{"round":1,"status":"ok","band":"low"}\n'
    path.write_text(old)
    for _ in range(2):
        observe(DriftMonitor(model, PUBLIC, strict=True, **options), *played)
    assert path.read_text().startswith(old)
    reports = read_log(path)
    assert [report.band_is_of_features for report in reports] == [True, False, False]
    assert (reports[0].band, "old kind" in reports[0].band_reason) == ("low", True)
    path.write_text(path.read_text().replace('"version":3', '"version":99'))
    with pytest.raises(LogError, match="upgrade flwr-nmi"):
        read_log(path)


def test_an_old_log_gets_its_problems():
    found = [(p.client, p.term, p.since, p.confirmed) for p in ROUNDS[-1].problems]
    assert found == [("clinic-b", "client-changed", 5, True), ("clinic-c", "failed", 6, True)]
    assert ROUNDS[0].problems == ()
    assert ROUNDS[-1].clients["clinic-c"].status is Status.FAILED
    assert ROUNDS[-1].ongoing == {"clinic-b": 5}


def test_an_old_log_gets_its_verdict_and_says_what_it_lacks():
    assert (ROUNDS[2].health, ROUNDS[2].health_reason) == ("healthy", "no alerts in 3 rounds")
    assert ROUNDS[-1].health == "needs-attention"
    assert [report.open_alerts for report in ROUNDS] == [None, None, 0, 0, 1, 1]
    assert "it holds no accuracy, label skew" in ROUNDS[-1].not_recorded
    for name in ("format-2", "format-3"):
        assert read_log(SAMPLES / f"{name}.jsonl")[-1].not_recorded is None


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT, "utf-8-sig"),
        (TEXT.replace("\n", "\r\n"), "utf-8"),
        ("\n" + TEXT.replace("\n", "\n \n\n"), "utf-8"),
        (TEXT.rstrip(), "utf-8"),
        (TEXT.replace('{"round"', '{"later":[1],"round"'), "utf-8"),
    ],
    ids=["BOM", "CRLF", "blank lines", "no last newline", "unknown key"],
)
def test_how_a_file_was_saved_changes_nothing(text, encoding):
    assert read_log(saved(text, encoding)) == ROUNDS


def test_a_log_in_utf_16_is_refused_with_the_remedy():
    with pytest.raises(LogError, match="such as UTF-16, save it as UTF-8"):
        read_log(saved(TEXT, "utf-16"))


def test_a_withdrawn_cause_or_difference_stays_in_the_words():
    header, line, *_ = TEXT.splitlines()
    alert = {"kind": "client-changed", "client": "a", "message": "Odd.", "cause": "label-noise"}
    changes = {"alerts": [alert], "differences": {"labelling": "they disagree", "sizes": "much"}}
    (report,) = read_log(saved(f"{header}\n{json.dumps(json.loads(line) | changes)}\n"))
    assert report.alerts[0].message == 'Odd. The cause was given as "label-noise".'
    assert (report.alerts[0].cause, report.differences) == (None, {"sizes": "much"})
    assert 'the difference "labelling", as they disagree' in report.band_reason


@pytest.mark.parametrize("kept", [1, 30, 400, -2])
def test_a_torn_last_line_gives_every_whole_round_and_a_warning(kept):
    with pytest.warns(UserWarning, match=f"line {len(LINES)} .* unfinished"):
        assert read_log(saved("".join(LINES[:-1]) + LINES[-1][:kept])) == ROUNDS[:-1]


def test_a_live_log_is_read_as_it_grows():
    with open_log(saved(LINES[0])) as reader, Path("run.jsonl").open("a") as file:
        for character in "".join(LINES[1:3]):
            print(character, end="", file=file, flush=True)
            reader.read_more()
        assert (reader.log.rounds, reader.log.warning) == (ROUNDS[:2], None)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINES[2][:50], "not valid JSON"),
        ("[1]", "expected dict"),
        ('{"status":"ok"}', "missing required field `round`"),
        ('{"round":2,"status":"fine"}', r"\$.status"),
        ('{"round":2,"status":"ok","nmi":NaN}', r"\$.nmi"),
        ('{"round":2,"status":"ok","clients":{"a":{"status":"ok","nmi":"1"}}}', r"\$.clients.*nmi"),
        ('{"round":' + "9" * 9_999 + "}", "too long"),
        ("[" * 100_000, "nested deeper"),
        ("x" * (MAX_LINE + 1), "longer than the limit"),
    ],
    ids=range(9),
)
def test_damage_in_the_middle_names_the_line(line, cause):
    with pytest.raises(LogError, match=f"line 3 of .*{cause}"):
        read_log(saved("".join([*LINES[:2], line + "\n", *LINES[3:]])))


def test_brackets_in_a_name_are_not_nesting():
    name = '\\"' + "[" * 40
    text = TEXT.replace('"clinic-a"', json.dumps(name))
    assert name in read_log(saved(text))[0].clients


def test_logs_are_never_overwritten_and_a_folder_gives_its_newest():
    model = net()
    older, newer = (DriftMonitor(model, PUBLIC, log_dir="logs") for _ in range(2))
    newer.observe(7, model.state_dict(), {"a": model.state_dict()})
    os.utime(older.log_path, (0, 0))
    Path("logs/other-tool.jsonl").write_text("{}")
    assert read_log(older.log_path) == []
    assert read_log("logs") == newer.history
