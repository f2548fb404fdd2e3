"""The parts of the page for one run, in the order of an operator's questions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flwr_nmi.log.contents import Log
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.runtime.text import sentence
from flwr_nmi.views import verdict
from flwr_nmi.views.answers import (
    Answer,
    about_a_client,
    about_run_faults,
    about_the_data,
    about_the_run,
)
from flwr_nmi.views.clients import ClientHistory, client_histories
from flwr_nmi.views.events import Event, events_of
from flwr_nmi.views.experiments import experiment_of, scoring_of, show_setting
from flwr_nmi.views.html import charts
from flwr_nmi.views.html.heatmap import NAMED_ROWS, heat_map, peer_matrix
from flwr_nmi.views.html.sections import Section
from flwr_nmi.views.html.stories import stories
from flwr_nmi.views.html.tiles import Tile, tiles_of
from flwr_nmi.views.phrases import quality_measure, state_text
from flwr_nmi.views.spells import Spell, spells_of
from flwr_nmi.views.tables import classes_table, figures_table, latest_with_layers
from flwr_nmi.views.templating import NODE_ID
from flwr_nmi.views.verdict import Verdict

_MOST_LISTED = 1_000
_MOST_ROWS = 2_000
_FIGURE_COLUMNS = 8
_USUAL_FLOOR = 0.6
_IN_TILES = ("Heterogeneity", "Label skew", "NMI", "Model")


@dataclass(frozen=True)
class RunPage:
    """What the page for one run shows. The fields from `state` on need a round."""

    key: str
    name: str
    verdict: Verdict
    warning: str | None
    settings: Mapping[str, str]
    state: str | None = None
    tiles: Sequence[Tile] = ()
    concerns: Sequence[Answer] = ()
    suspicions: Sequence[Answer] = ()
    spells: Sequence[tuple[str, Sequence[Spell]]] = ()
    facts: Sequence[Answer] = ()
    groups: Sequence[Sequence[str]] = ()
    before_the_clients: Sequence[Section] = ()
    clients: Mapping[str, Any] = field(default_factory=dict)
    has_node_ids: bool = False
    after_the_clients: Sequence[Section] = ()
    events: Sequence[Event] = ()  # the latest first
    event_count: int = 0


def run_page(name: str, log: Log) -> RunPage:
    rounds = log.rounds
    histories = client_histories(rounds)
    key = f"{log.path.resolve().parent.name}/{log.path.name}"
    page = RunPage(key, name, verdict.give_verdict(log, histories), log.warning, _settings(log))
    if not rounds:
        return page
    last = rounds[-1]
    events = events_of(rounds)
    spells = spells_of(rounds)
    of_clients = filter(None, map(about_a_client, histories[:_MOST_LISTED]))
    troubles = [*about_run_faults(last), *of_clients]
    answers = [*about_the_data(rounds), *about_the_run(rounds)]
    return replace(
        page,
        state=state_text(last, log.has_a_writer),
        tiles=tiles_of(rounds),
        concerns=[answer for answer in troubles if answer.term != "suspected"],
        suspicions=[answer for answer in troubles if answer.term == "suspected"],
        spells=sorted(spells.items(), key=_gravest_first)[:_MOST_LISTED],
        facts=list(_beside_the_tiles(answers)),
        groups=last.groups,
        before_the_clients=[*_charts(log, histories, events), *_tables(log)],
        clients=stories(log, histories, name, spells) if histories else {},
        has_node_ids=any(NODE_ID.fullmatch(history.name) for history in histories),
        after_the_clients=[*_heat_maps(rounds, histories, spells), *_peers(rounds)],
        events=events[::-1][:_MOST_LISTED],
        event_count=len(events),
    )


def _gravest_first(item: tuple[str, Sequence[Spell]]) -> tuple[bool, int]:
    _, spells = item
    return all(spell.standing == "suspected" for spell in spells), -spells[-1].last


def _beside_the_tiles(answers: Sequence[Answer]) -> Iterator[Answer]:
    """Yield the answers, with only the advice left of those that a tile or the groups show."""
    for answer in answers:
        if answer.topic not in _IN_TILES and answer.term != "groups":
            yield answer
        elif answer.advice:
            yield Answer("Try", answer.advice)


def _tables(log: Log) -> Iterator[Section]:
    classes = classes_table(log.rounds[-1], log.class_names)
    if classes.rows:
        yield Section("classes", classes.title, "recall", table=classes)
    if figures := figures_table(log.rounds, _FIGURE_COLUMNS, _MOST_LISTED):
        yield Section("figures", figures.title, table=figures)


def _charts(
    log: Log, histories: Sequence[ClientHistory], events: Sequence[Event]
) -> Iterator[Section]:
    rounds = log.rounds
    numbers = [report.round for report in rounds]

    def by_round(title: str, term: str, figure: Any) -> Section:
        return Section(term, title, term, figure=charts.mark_events(figure, events))

    if any(report.band for report in rounds):
        yield by_round("Heterogeneity", "heterogeneity", charts.band_chart(rounds))
    if any(report.skew is not None for report in rounds):
        yield by_round("Label skew", "label skew", charts.skew_chart(rounds))
    title = "NMI between the clients' models and the global one"
    yield by_round(title, "NMI", charts.rounds_chart(rounds, histories, log.thresholds))
    if measure := quality_measure(rounds):
        line = {measure.term: (numbers, [measure.of(report) for report in rounds])}
        figure = charts.series_chart(line, measure.style, measure.term)
        yield by_round(sentence(measure.title)[:-1], measure.term, figure)
    if latest := latest_with_layers(rounds):
        yield Section(
            "depth",
            f"NMI by layer, in round {latest.round}",
            remark="The thick line is the mean NMI, and each thin one a client's.",
            figure=charts.depth_chart(latest, log.thresholds),
        )
        lines = {
            layer: (numbers, [(report.layers or {}).get(layer) for report in rounds])
            for layer in latest.layers or ()
        }
        figure = charts.with_nmi_axis(charts.series_chart(lines, ".2f", "NMI"), log.thresholds)
        yield Section("layers", "NMI by layer and round", figure=figure)


def _heat_maps(
    rounds: Sequence[RoundReport],
    histories: Sequence[ClientHistory],
    spells: Mapping[str, Sequence[Spell]],
) -> Iterator[Section]:
    if not histories:
        return
    is_everyone = len(histories) <= NAMED_ROWS
    title = "Clients by round" if is_everyone else f"The {NAMED_ROWS} that differ most, by round"
    figure = heat_map(rounds, histories[:NAMED_ROWS], spells)
    yield Section("heat map", title, figure=figure, legend="bands")
    if not is_everyone:
        shown = histories[:_MOST_ROWS]
        title = f"An overview of {len(shown):,} clients"
        yield Section("overview", title, figure=heat_map(rounds, shown, {}), is_folded=True)


def _peers(rounds: Sequence[RoundReport]) -> Iterator[Section]:
    compared = (r for r in reversed(rounds) if any(s.peer_nmi for s in r.clients.values()))
    if report := next(compared, None):
        peers = (score.peer_nmi.values() for score in report.clients.values() if score.peer_nmi)
        floor = min(_USUAL_FLOOR, *map(min, peers))
        yield Section(
            "peers",
            f"NMI between the clients, in round {report.round}",
            "peer NMI",
            "Like clients stand side by side.",
            peer_matrix(report, floor),
            legend="scale",
            floor=floor,
        )


def _settings(log: Log) -> dict[str, str]:
    facts = {"log": log.path.name, "started": log.header.get("created")} | experiment_of(log)
    facts |= {f"public {key}": value for key, value in log.header["data"].items()}
    return {name: show_setting(value) for name, value in (facts | scoring_of(log)).items()}
