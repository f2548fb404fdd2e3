"""Run the checks on each client, and raise what is not common to most of them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from flwr_nmi.findings.alerts.detector import ALERTS
from flwr_nmi.findings.checks import replies
from flwr_nmi.findings.checks.fault import Fault, Streak, extend, is_news
from flwr_nmi.findings.finding import Finding
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import Alert, AlertKind, RoundReport
from flwr_nmi.runtime.text import show_name

# A client gets the first that applies.
CHECKS = (
    replies.count_is_impossible,
    replies.started_from_a_new_model,
    replies.weights_blow_up,
    replies.inputs_are_far_larger,
    replies.started_from_its_own_model,
    replies.started_from_an_old_model,
)
_OF_THE_RUN_TOO = (Cause.WRONG_START, Cause.DIVERGED)
_SOUND_TURNS = 2  # before a fault, for it to be a change


@dataclass(frozen=True)
class ClientCheckMemory:
    """`common` is a fault that most of the last round's clients had, which makes it the run's."""

    streaks: Mapping[str, Streak] = field(default_factory=dict)
    common: Fault | None = None

    @property
    def open(self) -> dict[str, Streak]:
        return {name: streak for name, streak in self.streaks.items() if streak.is_open}

    @property
    def harmful(self) -> list[str]:
        return [name for name, streak in self.open.items() if streak.fault.is_harmful]


def check_clients(
    memory: ClientCheckMemory, now: Measurements, report: RoundReport
) -> tuple[ClientCheckMemory, RoundReport]:
    if not now.settings.sensitivity:
        return ClientCheckMemory(), report
    faults: dict[str, Fault] = {}
    for name, fault in (found for check in CHECKS for found in check(now)):
        faults.setdefault(name, fault)
    measured = [name for name, client in now.clients.items() if client.sample]
    common = _common_fault(faults, len(measured))
    if common or now.run_is_at_fault:  # all else that a client shows may follow from that
        faults = {n: f for n, f in faults.items() if f.cause is Cause.EXAMPLE_COUNT}

    attendance, checked = ALERTS.memory_in(now.memories).attendance, sorted({*measured, *faults})
    gone = [name for name in attendance.who_left([*memory.streaks]) if name not in checked]
    before = {name: streak for name, streak in memory.streaks.items() if name not in gone}
    after = {name: extend(before.get(name), faults.get(name), report.round) for name in checked}
    turns = dict(zip(checked, attendance.clients.turns_of(checked).tolist(), strict=True))
    alerts = [
        _alert(name, streak, turns[name])
        for name, streak in after.items()
        if streak and is_news(before.get(name), streak)
    ]
    streaks = {name: streak for name, streak in (before | after).items() if streak}
    was_open, memory = memory.open, ClientCheckMemory(streaks, common)
    return memory, replace(
        report,
        alerts=(*report.alerts, *alerts),
        ongoing={name: streak.since for name, streak in memory.open.items()},
        recovered=tuple(name for name in was_open if name in after and not after[name]),
        departed=tuple(name for name in gone if name in was_open),
    )


def _common_fault(faults: Mapping[str, Fault], clients: int) -> Fault | None:
    counts = Counter(fault.cause for fault in faults.values() if fault.cause in _OF_THE_RUN_TOO)
    for cause, count in counts.most_common(1):
        shown = {name: fault for name, fault in faults.items() if fault.cause is cause}
        worst = max(shown, key=lambda name: shown[name].evidence[0].value)
        # A check that needs several turns also misses some clients, so half are enough for it.
        if 2 * count > clients or (2 * count == clients > 2 and shown[worst].turns > 1):
            who = f"at {count:,} of {clients:,} clients, such as {show_name(worst)}"
            if cause is Cause.DIVERGED:
                who = f"at {count:,} of {clients:,} clients, and first of all at {show_name(worst)}"
            turns = min(shown[worst].turns, 2)  # many clients bear each other out
            return replace(shown[worst], text=f"{who}, {shown[worst].text}", turns=turns)
    return None


def _alert(name: str, streak: Streak, earlier_turns: int) -> Alert:
    kind, how = AlertKind.CLIENT_OUTLIER, f"is at fault since round {streak.since}"
    if earlier_turns - (streak.turns - 1) >= _SOUND_TURNS:
        kind, how = AlertKind.CLIENT_CHANGED, f"changed in round {streak.since}"
    fault = streak.fault
    message = f"{show_name(name)} {how}: {fault.text}."
    return Alert(kind, name, message, fault.cause, evidence=fault.evidence)


CLIENT_CHECKS = Finding(
    "client_checks",
    "check the replies",
    ClientCheckMemory,
    check_clients,
    before_aggregation=True,
    decides_health=True,
)
