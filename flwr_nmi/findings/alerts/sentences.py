"""Each alert as one sentence with its figures."""

from collections.abc import Callable, Collection
from statistics import median

from flwr_nmi.records import Alert, AlertKind, ClientScore
from flwr_nmi.text import plural, show_name, show_nmi

Scores = Collection[ClientScore]

_FIGURES: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("nmi", "NMI", show_nmi),
    ("update_norm", "update norm", "{:.3g}".format),
    ("reversal", "reversal", "{:.2f}".format),
)


def changed(name: str, server_round: int, now: ClientScore, usual: Scores) -> Alert:
    figures = _compare([now], usual, "usually")
    message = f"{show_name(name)} changed in round {server_round}: {figures}."
    return Alert(AlertKind.CLIENT_CHANGED, name, message)


def outlier(name: str, recent: Scores, peers: Scores) -> Alert:
    figures = _compare(recent, peers, "peers")
    message = f"{show_name(name)} stands apart from its {plural(len(peers), 'peer')}: {figures}."
    return Alert(AlertKind.CLIENT_OUTLIER, name, message)


def shifted(server_round: int, now: Scores, before: Scores) -> Alert:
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


def _compare(these: Scores, those: Scores, label: str) -> str:
    parts = []
    for field, title, show in _FIGURES:
        a, b = (
            [v for s in scores if (v := getattr(s, field)) is not None] for scores in (these, those)
        )
        if a and b:
            parts.append(f"{title} {show(median(a))} ({label} {show(median(b))})")
    return ", ".join(parts)
