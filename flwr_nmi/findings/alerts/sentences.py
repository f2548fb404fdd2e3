"""Each alert as one sentence with its figures."""

from collections.abc import Collection, Mapping
from statistics import median

from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records import Alert, AlertKind, ClientScore
from flwr_nmi.text import plural, show_name

Figures = Mapping[str, float]  # the signals that sentences quote, for one client and round
Turns = Collection[Figures]


def figures_of(score: ClientScore) -> Figures:
    quoted = ((signal.name, getattr(score, signal.name)) for signal in SIGNALS if signal.quote)
    return {name: value for name, value in quoted if value is not None}


def changed(name: str, server_round: int, now: Figures, usual: Turns) -> Alert:
    figures = _compare([now], usual, "usually")
    message = f"{show_name(name)} changed in round {server_round}: {figures}."
    return Alert(AlertKind.CLIENT_CHANGED, name, message)


def outlier(name: str, recent: Turns, peers: Turns) -> Alert:
    figures = _compare(recent, peers, "peers")
    message = f"{show_name(name)} stands apart from its {plural(len(peers), 'peer')}: {figures}."
    return Alert(AlertKind.CLIENT_OUTLIER, name, message)


def shifted(server_round: int, now: Turns, before: Turns) -> Alert:
    figures = _compare(now, before, "before")
    message = (
        f"Most of {len(now):,} clients moved at once in round {server_round}: median {figures}."
    )
    return Alert(AlertKind.FEDERATION_SHIFTED, None, message)


def withheld(kind: AlertKind, server_round: int) -> Alert:
    """With `per_client=False`. Even a median is one client's figure."""
    what = {
        AlertKind.CLIENT_CHANGED: "A client changed",
        AlertKind.CLIENT_OUTLIER: "A client stood apart from its peers",
        AlertKind.FEDERATION_SHIFTED: "Most clients moved at once",
    }[kind]
    return Alert(
        kind, None, f"{what} in round {server_round} (per_client=False withholds the rest)."
    )


def _compare(these: Turns, those: Turns, label: str) -> str:
    parts = []
    for signal in SIGNALS:
        a, b = ([t[signal.name] for t in turns if signal.name in t] for turns in (these, those))
        if signal.quote and a and b:
            now, usual = signal.quote(median(a)), signal.quote(median(b))
            parts.append(f"{signal.title} {now} ({label} {usual})")
    return ", ".join(parts)
