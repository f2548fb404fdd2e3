"""Count how often each kind of statement is true, over every run of the study."""

from collections.abc import Iterator

from benchmarks.tables import share_of, table
from benchmarks.validation.apps import design
from benchmarks.validation.apps.app import AppResult
from benchmarks.validation.apps.site_faults import CHANGES, OTHER_INPUTS
from benchmarks.validation.apps.split_tables import split_trials
from benchmarks.validation.apps.splits import ALIKE
from benchmarks.validation.apps.trials import AppTrial, run_trials
from benchmarks.validation.runner import Study
from flwr_nmi import Alert, AlertKind, Cause, Difference

Statement = tuple[str, bool]  # its kind, and whether it is true
_ANY_CLIENT = "a client is named, by any alert"


def statement_tables(study: Study) -> Iterator[str]:
    trials = [trial for group in design.sound_runs(study).values() for trial in group]
    trials += design.faulty_runs(study) + design.harmless_changes(study)
    trials += design.other_input_runs(study)
    trials += design.faults_among_many_classes(study) + design.run_fault_runs(study)
    trials += [t for task in design.TASKS for part in design.task_runs(study, task) for t in part]
    found: dict[str, list[bool]] = {}
    for trial, result in run_trials(study, trials).items():
        for kind, is_true in _statements(trial, result):
            found.setdefault(kind, []).append(is_true)
    splits = [trial for group in split_trials(study).values() for trial in group]
    for trial, result in run_trials(study, splits).items():
        if Difference.INPUTS in result.history[-1].differences:
            are_alike = ALIKE in trial.name or trial.consortium.is_tiny or "label" in trial.name
            found.setdefault("difference: `inputs`", []).append(not are_alike)
    rows = ([kind, len(truths), share_of(truths)] for kind, truths in sorted(found.items()))
    yield table("How often each kind of statement is true", ["statement", "made", "true"], rows)


def names_a_faulty_client(trial: AppTrial, result: AppResult) -> list[bool]:
    """For each client that an alert names, whether it is at fault."""
    clients = dict.fromkeys(alert.client for alert in result.alerts if alert.client)
    return [bool(_true_causes(trial, result, client)) for client in clients]


def _statements(trial: AppTrial, result: AppResult) -> Iterator[Statement]:
    """What is repeated within a run counts once."""
    yield from ((_ANY_CLIENT, is_true) for is_true in names_a_faulty_client(trial, result))
    said = {(a.client, *each) for a in result.alerts for each in _claims(trial, result, a)}
    yield from ((kind, is_true) for _, kind, is_true in said)


def _claims(trial: AppTrial, result: AppResult, alert: Alert) -> Iterator[Statement]:
    causes = _true_causes(trial, result, alert.client)
    if alert.kind is AlertKind.RUN_FAULT:
        # Damage and no progress name no cause, so they are true of any run with a fault.
        is_vague = alert.cause in (None, Cause.NOT_LEARNING) and bool(causes or trial.site_fault)
        yield f"run fault: `{alert.cause or 'damage'}`", alert.cause in causes or is_vague
        return
    yield f"alert: `{alert.kind}`", bool(causes)
    if alert.cause:
        yield f"cause at a client: `{alert.cause}`", alert.cause in causes
    if alert.classes:
        yield "pair of classes", bool(causes) and set(alert.classes) <= result.relabelled


def _true_causes(trial: AppTrial, result: AppResult, client: str | None) -> tuple[str, ...]:
    """What is wrong with a client, or with the run. A bug in all clients' code is each one's."""
    variation = trial.variation
    is_culprit = client == result.culprit
    if trial.site_fault in OTHER_INPUTS:
        # An alert is due where such inputs set in, or the model cannot serve them beside the rest.
        changed = result.changed or [result.culprit]
        is_served = bool(result.served) and client in result.well_served
        is_news = client in (None, *changed) and (trial.onset > 1 or not is_served)
        return (Cause.OTHER_INPUTS,) if is_news else ()
    if trial.site_fault:
        cause = CHANGES[trial.site_fault].cause
        blows_up = (Cause.DIVERGED,) * (
            trial.site_fault == "inputs times 255"
        )  # as such inputs can
        return (cause, *blows_up) if is_culprit and cause else ()
    if client is None:
        return variation.causes
    has_the_bug = is_culprit if variation.at_one_site else variation.client != variation.others
    return variation.causes if has_the_bug else ()
