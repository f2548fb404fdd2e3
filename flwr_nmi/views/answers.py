"""The answers to an operator's questions: about the data, the run, the model and each client."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from flwr_nmi.log.contents import Log
from flwr_nmi.records.bands import Band
from flwr_nmi.records.causes import Cause, advice
from flwr_nmi.records.problems import AlertKind, Check, Problem
from flwr_nmi.records.reports import ENOUGH_SAMPLES, WITHHELD, RoundReport
from flwr_nmi.records.statuses import Status
from flwr_nmi.runtime.text import plural, printable, show_class, show_name
from flwr_nmi.views import phrases
from flwr_nmi.views.client_figures import figures_text
from flwr_nmi.views.clients import ClientHistory

_FOR_STATUS = {
    Status.FAILED: "Check that the client is up and reachable, and read its own log.",
    Status.NON_FINITE: "Have the client look for NaN in its data, and lower its learning rate.",
    Status.INCOMPATIBLE: "Check that the client runs the same version of the app and the model.",
    Status.COLLAPSED: "Have the client check the scale of its inputs, and lower its learning rate.",
}
_FOR_HETEROGENEITY = (
    "If accuracy stalls, compare strategies and local epochs on a split like this one, as the "
    "example sweep.py does."
)
_FOR_GROUPS = "Ask what each group's clients share, such as a scanner or a labelling rule."
_FOR_UNDERSERVED = (
    "Check whether the client's data has changed, or is prepared in another way than the others'."
)
_WITHOUT_EVIDENCE = "Ask the client what changed in its data or code. This log cannot say more."
_FOR_DAMAGE = (
    "Look for what the clients share: a release, a data source or a learning rate. "
    "Then go back to a checkpoint from before that round."
)

MOST_EXPLAINED = 3


@dataclass(frozen=True)
class Answer:
    """What is said on one topic. `term` is the glossary's word for it."""

    topic: str
    text: str
    term: str | None = None
    advice: str | None = None
    client: str | None = None
    evidence: str | None = None

    @property
    def notes(self) -> list[str]:
        """The lines that follow its text."""
        notes = {"Evidence": self.evidence and f"{self.evidence}.", "Try": self.advice}
        return [f"{title}: {text}" for title, text in notes.items() if text]

    @property
    def details(self) -> list[str]:
        return [self.text, *(f"  {note}" for note in self.notes)]

    @property
    def lines(self) -> list[str]:
        return [f"{self.topic}: {self.text}.", *self.details[1:]]


def about_the_data(rounds: Sequence[RoundReport]) -> list[Answer]:
    """Return the heterogeneity band, and then its evidence."""
    last = rounds[-1]
    text = phrases.band_text(last)
    if change := next((r.band_change for r in reversed(rounds) if r.band_change), None):
        text += f"; it went from {change.before} to {change.after} in round {change.since}"
    is_notable = last.band is not None and last.band.level >= Band.MODERATE.level
    remedy = _FOR_HETEROGENEITY if is_notable and not last.run_faults else None
    answers = [
        Answer("Heterogeneity", text, "heterogeneity", remedy),
        Answer("Label skew", phrases.skew_text(last), "label skew"),
    ]
    if last.nmi is not None:
        clients = plural(last.counts.get(Status.OK, 0), "client")
        text = f"{phrases.nmi_text(last)}, over {clients} in round {last.round}"
        if last.watches_outputs:
            text += f"; {phrases.WATCHES_OUTPUTS}"
        answers.append(Answer("NMI", text, "NMI"))
    if last.differences:
        answers.append(Answer("The clients also seem to differ in", phrases.differences_text(last)))
    return answers


def lines_about_the_data(rounds: Sequence[RoundReport]) -> list[str]:
    return [line for answer in about_the_data(rounds) for line in answer.lines] if rounds else []


def about_the_run(rounds: Sequence[RoundReport]) -> list[Answer]:
    """Return what is to be said of the run's course and of its model."""
    last = rounds[-1]
    answers = list(_about_the_course(rounds))
    if last.not_recorded:
        answers.append(Answer("Old log", printable(last.not_recorded)))
    if last.accuracy_reason:  # the clients' own figures then say more than the public ones
        answers += [*about_the_clients(rounds), about_the_model(rounds)]
    else:
        answers += [about_the_model(rounds), *about_the_clients(rounds)]
    if last.weak_classes and not (last.accuracy_reason or last.run_faults):
        weakest, *others = last.weak_classes
        text = "".join(f", {each.name} ({each.recall:.0%} of {each.samples:,})" for each in others)
        answers.append(Answer("Weakest classes", printable(f"{weakest}{text}"), "recall"))
    if last.reason:
        answers.append(Answer(f"Round {last.round}", f"{last.status}: {printable(last.reason)}"))
    if last.unchecked:
        answers.append(Answer("Not checked", printable(last.unchecked)))
    return answers


def _about_the_course(rounds: Sequence[RoundReport]) -> Iterator[Answer]:
    """Yield the groups, the quarantine and the restarts, if there were any."""
    last = rounds[-1]
    if last.groups:
        groups = phrases.groups_text(last)
        yield Answer(f"{len(last.groups)} groups", groups, "groups", _FOR_GROUPS)
    if last.quarantine_is_on:
        reason = f"; {printable(last.quarantine_reason)}" if last.quarantine_reason else ""
        release = f"; {phrases.RETURNS_WHEN}" if last.quarantined else ""
        yield Answer("Quarantine", _left_out(rounds) + reason + release, "quarantine")
    if restarts := [report.round for report in rounds if report.restarted]:
        yield Answer("Restarts", f"{len(restarts):,}, the last before round {restarts[-1]}")


def _left_out(rounds: Sequence[RoundReport]) -> str:
    """Return who is in quarantine, by the round in which that began."""
    since: dict[str, int] = {}
    for report in rounds:
        since = {name: since.get(name, report.round) for name in report.held_after(since)}
    if WITHHELD in since or not since:
        names = phrases.names_text(rounds[-1].quarantined) or "nobody"
        return f"{names} left out in round {rounds[-1].round}"
    by_round: dict[int, tuple[str, ...]] = {}
    for name, number in since.items():
        by_round[number] = (*by_round.get(number, ()), name)
    parts = [
        f"{phrases.names_text(names)} left out since round {n}" for n, names in by_round.items()
    ]
    if len(parts) > MOST_EXPLAINED:
        parts[MOST_EXPLAINED:] = ["and more"]
    return "; ".join(parts)


def about_run_faults(last: RoundReport) -> Iterator[Answer]:
    """Yield each cause of a fault of the run with its remedy, and what is only suspected."""
    for problem in last.problems:
        if problem.client is None and problem.cause and problem.confirmed:
            text = f"{problem.cause}, since round {problem.since}"
            evidence = _dated_evidence(problem)
            yield Answer("Cause", text, advice=advice(problem.cause), evidence=evidence)
        elif problem.client is None and not problem.confirmed:
            yield Answer("Watching", printable(problem.message).removesuffix("."), "suspected")


def _dated_evidence(problem: Problem) -> str | None:
    return (text := phrases.evidence_text(problem)) and f"in round {problem.as_of}, {text}"


def about_a_client(history: ClientHistory) -> Answer | None:
    """Return what is wrong with a client, or is suspected of it, and what to try."""
    if not history.problems:
        return None
    problem = history.problems[0]
    text = printable(problem.message)
    evidence = _dated_evidence(problem)
    if problem.as_of != history.now:
        text += f" (Said in round {problem.as_of}.)"
    if problem.status:
        remedy = _FOR_STATUS.get(problem.status, advice(None))
        evidence = None
    elif problem.kind is AlertKind.CLIENT_UNDERSERVED:
        remedy = _FOR_UNDERSERVED
    else:
        remedy = advice(problem.cause) if problem.cause or evidence else _WITHOUT_EVIDENCE
    term = problem.term if problem.confirmed else "suspected"
    return Answer(history.state, text, term, remedy, history.name, evidence)


def confusions(history: ClientHistory, class_names: Sequence[str]) -> list[str]:
    """Return the classes that a client seems to swap now. Earlier swaps are among its events."""
    pairs = (pair for problem in history.problems for pair in problem.classes)
    return [f"{show_class(a, class_names)} as {show_class(b, class_names)}" for a, b in pairs]


def label_mix(log: Log, history: ClientHistory) -> tuple[str, list[tuple[str, float]]]:
    """Return a note on a client's last recorded mix, and that mix from its largest share."""
    for number, score in reversed(history.turns):
        if score.label_mix:
            doubt = next(r.skew_reason for r in reversed(log.rounds) if r.round == number)
            note = f"a rough estimate from its model in round {number}"
            largest = sorted(enumerate(score.label_mix), key=lambda item: -item[1])
            shares = [(show_class(index, log.class_names), share) for index, share in largest]
            return f"{note}; {printable(doubt)}" if doubt else note, shares
    return "not recorded; label_mix=True records it for a classifier", []


@dataclass(frozen=True)
class ModelCourse:
    """The last round in which the model was graded, and its best."""

    measure: phrases.Measure
    now: RoundReport
    best: RoundReport
    remarks: Sequence[str]

    @property
    def trend(self) -> str:
        measure = self.measure
        if measure.show(self.now) == measure.show(self.best):
            return "its best so far"
        way = "up" if measure.should_fall else "down"
        return f"{way} from {measure.show(self.best)} in round {self.best.round}"


def course_of_the_model(rounds: Sequence[RoundReport]) -> ModelCourse | None:
    """Set the model's last grade against its best, if it has any."""
    measure = phrases.quality_measure(rounds)
    graded = [report for report in rounds if measure and measure.of(report) is not None]
    if measure is None or not graded:
        return None
    sign = -1 if measure.should_fall else 1
    now = graded[-1]
    best = max(graded, key=lambda report: sign * (measure.of(report) or 0.0))
    remarks = [f"{term} {value:.3g}" for term, value in phrases.task_figures(now).items()][1:]
    if measure.term == "balanced accuracy":
        if now.auc is not None and now.accuracy is not None:
            remarks.append(f"plain accuracy {now.accuracy:.2f}")
            remarks.append(f"AUC {now.auc:.2f}, where a guess has 0.5")
        fewest = min(filter(None, now.class_samples), default=ENOUGH_SAMPLES)
        if fewest < ENOUGH_SAMPLES:
            remarks.append(f"it is unsure, as one class has only {plural(fewest, 'public sample')}")
    if Cause.PUBLIC_DATA in rounds[-1].run_faults:
        remarks.append("but the public data misleads")
    if now.accuracy_reason:
        remarks.append(f"but {printable(now.accuracy_reason)}")
    return ModelCourse(measure, now, best, remarks)


def about_the_model(rounds: Sequence[RoundReport]) -> Answer:
    """Say how good the global model is, and what to try if it has got worse."""
    last = rounds[-1]
    has_fallen = any(p.check in (Check.DAMAGE, Check.DECLINE) for p in last.problems)
    remedy = _FOR_DAMAGE if has_fallen and not last.run_faults else None
    course = course_of_the_model(rounds)
    if course is None:
        why = "not measured, which takes labels in the public data"
        if last.not_recorded:
            why = phrases.NOT_RECORDED
        return Answer("Model", f"its accuracy is {why}", advice=remedy)
    measure = course.measure
    text = f"public {measure.term} {measure.show(course.now)} in round {course.now.round}"
    return Answer(
        "Model", "; ".join([f"{text}, {course.trend}", *course.remarks]), measure.term, remedy
    )


def about_the_clients(rounds: Sequence[RoundReport]) -> list[Answer]:
    """Say how the model does by the clients' own figures, if they send any."""
    if (text := figures_text(rounds)) is None:
        return []
    worst = list(rounds[-1].served_worst.items())[:MOST_EXPLAINED]
    text += "".join(f"; {show_name(name)} is served badly: {printable(why)}" for name, why in worst)
    return [Answer("Clients", text)]
