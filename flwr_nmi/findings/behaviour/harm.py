"""Alarms for a client whose training makes the model worse."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flwr_nmi.findings.behaviour.alarms import Alarm
from flwr_nmi.findings.behaviour.baselines import medians_of_the_others
from flwr_nmi.records.figures import by_metric, direction, training_figures
from flwr_nmi.records.problems import Evidence
from flwr_nmi.records.reports import ClientScore, RoundReport
from flwr_nmi.runtime.text import show_name


def no_harm(is_measured: bool) -> str:
    """Say why a suspicion is no more than that."""
    return "No harm is proven so far." if is_measured else "Harm cannot be measured here."


@dataclass(frozen=True)
class HarmTest:
    """How the signal `harm` is read. With `stands_alone`, harm is an alarm of its own."""

    limit: float
    text: str
    name: str
    stands_alone: bool = False

    def judge(self, clients: Mapping[str, ClientScore]) -> dict[str, Alarm]:
        """Give each client an alarm for the harm that it does beyond its peers'.

        Harm that the peers do too comes from the run, as from a high learning rate.
        """
        harms = {name: score.harm for name, score in clients.items() if score.harm is not None}
        values = np.array(list(harms.values()))
        usual = np.maximum(-medians_of_the_others(-values), 0) if len(harms) > 1 else values
        beyond = values - usual
        if self.stands_alone:  # a loss has no bound, and grows unevenly when all training blows up
            beyond = (beyond - usual) / (1 + usual)
        return {
            name: Alarm(
                value / self.limit,
                text=self.text.format(times=1 + harms[name]),
                evidence=(Evidence(self.name, value, self.limit, True),),
            )
            for name, value in zip(harms, beyond.tolist(), strict=True)
        }


_HARM = 0.15  # for a classifier: the rise in its Brier score on data like the client's own
BY_LABELS = HarmTest(
    _HARM,
    "its training makes the model worse on data like its own",
    "rise in the error on such data (Brier score)",
)
BY_ANSWERS = HarmTest(
    _HARM,
    "its training overturns the global model's answers on data like its own",
    "change in those answers (Brier score)",
)
_RISE_IN_LOSS = 0.2  # the share by which a task's loss rises on every part of the public data
BY_LOSS = HarmTest(
    _RISE_IN_LOSS,
    "its loss is at least {times:.2g} times the global model's, on every part of the public data",
    "how much its training raises that loss, where 1 is a doubling",
    stands_alone=True,
)

_OWN_LOSS = 10.0  # times the highest training loss that any other client reports


def own_losses(report: RoundReport) -> dict[str, Alarm]:
    """Set the highest training loss that any client reports against the next highest."""
    for metric, values in by_metric(training_figures(report)).items():
        if direction(metric) < 0 and len(values) > 2:
            worst, second = heapq.nlargest(2, values, key=values.__getitem__)
            if values[second] > 0:
                ratio = values[worst] / values[second]
                name = show_name(metric)
                text = f"its own {name} is {ratio:,.0f} times any other client's"
                evidence = Evidence(
                    f"its own {name}", values[worst], values[second], whose="the next highest is"
                )
                return {worst: Alarm(ratio / _OWN_LOSS, text=text, evidence=(evidence,))}
    return {}
