import csv
import io

from benchmarks.validation.faults import REPORTED
from flwr_nmi import RoundReport, Status, read_log, to_dataframe
from flwr_nmi.cli import main
from tests.support import SAMPLE_LOG, digits, federate
from tests.views.names import NAMES, awkward_log


def export(capsys, log):
    assert main(["export", str(log)]) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_one_row_a_client_and_round_with_blanks_for_the_unmeasured(capsys):
    rows = export(capsys, SAMPLE_LOG)
    frame = to_dataframe(SAMPLE_LOG)
    expected = [(r.round, n, c.nmi) for r in read_log(SAMPLE_LOG) for n, c in r.clients.items()]
    found = [(int(r["round"]), r["client"], float(r["nmi"]) if r["nmi"] else None) for r in rows]
    assert found == expected
    assert list(frame.columns) == list(rows[0])
    assert frame.nmi.dropna().tolist() == [nmi for _, _, nmi in expected if nmi]
    assert frame.dropna(subset="alerts").client.tolist() == ["clinic-b"]


def test_a_round_without_clients_keeps_its_row():
    assert to_dataframe([RoundReport(4, Status.OK, nmi=0.5)]).round_nmi.tolist() == [0.5]


def test_no_cell_is_a_formula_and_long_names_stay_apart(capsys):
    names = {row["client"] for row in export(capsys, awkward_log())}
    assert len(names) == len(NAMES) + 1
    assert names >= {"'=1+1", "' @SUM(A1);'-2", "病院 مستشفى 🏥"}
    assert all(len(name) <= 64 and name.isprintable() for name in names)


def test_a_row_has_the_findings_of_its_client_and_of_its_round():
    flips = {"c1": REPORTED["stall"]}
    monitor = federate(digits(), 7, lambda n: flips if n == 7 else {}, labelled=True)
    frame = to_dataframe(monitor.history)
    report = monitor.history[-1]
    (row,) = frame.dropna(subset="cause").itertuples()
    assert (row.client, row.cause, row.alert_since, row.cost) == (
        "c1",
        "stalled",
        7,
        report.alerts[0].cost,
    )
    assert (row.round_accuracy, row.round_skew_band) == (report.accuracy, report.skew_band)
    assert row.round_health == "needs-attention"
