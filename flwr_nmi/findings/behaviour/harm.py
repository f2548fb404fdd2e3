"""The evidence that confirms a suspicion: harm to the model, or the client's own loss."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.behaviour.alarms import Alarm, medians_of_the_others
from flwr_nmi.records.figures import by_metric, direction, training_figures
from flwr_nmi.records.reports import ClientScore, Evidence, RoundReport
from flwr_nmi.runtime.text import show_name


@dataclass(frozen=True)
class HarmTest:
    """How the signal `harm` is read. With `stands_alone`, harm is an alarm of its own."""

    limit: float
    text: str
    name: str
    stands_alone: bool = False

    def judge(self, clients: Mapping[str, ClientScore]) -> dict[str, Alarm]:
        """Harm that the peers do too is left out: it comes from the run, as from a high rate."""
        harms = {name: score.harm for name, score in clients.items() if score.harm is not None}
        values = np.array(list(harms.values()))
        usual = np.maximum(-medians_of_the_others(-values), 0) if len(harms) > 1 else values
        beyond = (values - usual) / (1 + usual * self.stands_alone)
        return {
            name: Alarm(
                value / self.limit,
                text=self.text,
                evidence=(Evidence(self.name, value, self.limit, True),),
            )
            for name, value in zip(harms, beyond.tolist(), strict=True)
        }


BY_LABELS = HarmTest(
    th.HARM,
    "its training makes the model worse on data like its own",
    "rise in the error on such data (Brier score)",
)
BY_ANSWERS = HarmTest(
    th.HARM,
    "its training overturns the global model's answers on data like its own",
    "change in those answers (Brier score)",
)
BY_LOSS = HarmTest(
    th.RISE_IN_LOSS,
    "its training makes the model worse on every part of the public data",
    "rise in the loss where it rises least, as a share",
    stands_alone=True,
)


def own_losses(report: RoundReport) -> dict[str, Alarm]:
    """For the client that reports the highest training loss: that, over the next highest."""
    for metric, values in by_metric(training_figures(report)).items():
        if direction(metric) < 0 and len(values) > 2:
            worst, second = heapq.nlargest(2, values, key=values.__getitem__)
            if values[second] > 0:
                ratio, name = values[worst] / values[second], show_name(metric)
                text = f"its own {name} is {ratio:,.0f} times any other client's"
                evidence = Evidence(f"its own {name}", values[worst], values[second])
                return {worst: Alarm(ratio / th.OWN_LOSS, text=text, evidence=(evidence,))}
    return {}
