"""A log whose client names try everything."""

from dataclasses import replace

from flwr_nmi import Alert, AlertKind, ClientScore, RoundReport, Status, band
from flwr_nmi.log.writer import LogWriter
from flwr_nmi.rounds.summary import summarize

NAMES = [
    "</script><script>window.owned=1</script>",
    '<img src="x" onerror="window.owned=1">',
    "<a href='x'>%{z}</a> &amp; $body",
    "[bold red]x[/nope] :smile:",
    "\x1b]0;x\x07\x9b2J\r\n\u202e",
    "=1+1",
    " @SUM(A1);-2",
    "病院 مستشفى 🏥",
    "\ud800",
    "007",
    "x" * 9_000 + "a",
    "x" * 9_000 + "b",
]


def awkward_log():
    log = LogWriter("awkward", {"settings": {NAMES[0]: NAMES[1]}, "data": {}})
    for number in (1, 2):
        clients = {
            name: ClientScore(Status.OK, nmi=i / 20, band=band(i / 20), layers={NAMES[0]: 0.5})
            for i, name in enumerate(NAMES)
        }
        clients["down"] = ClientScore(Status.FAILED, NAMES[1] + NAMES[4])
        alerts = tuple(Alert(AlertKind.CLIENT_CHANGED, name, name) for name in NAMES[:5])
        report = summarize(RoundReport(number, Status.OK, clients=clients), None)
        log.append(replace(report, alerts=alerts, ongoing=dict.fromkeys(NAMES[:5], 1)))
    return str(log.path)
