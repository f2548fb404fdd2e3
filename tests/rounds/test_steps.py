from flwr_nmi import DriftMonitor
from flwr_nmi.measuring.global_models import read_aggregate, read_start
from flwr_nmi.measuring.replies import gather
from flwr_nmi.rounds.state import state_to_data as to_data
from flwr_nmi.rounds.steps import assess, commit
from tests.support import PUBLIC, net, observe, one_round, untimed


def test_assessing_before_aggregation_changes_nothing_and_runs_no_model_twice():
    model = net()
    passes = []
    first = one_round(net())
    (start, end, clients) = one_round(model)
    expected = DriftMonitor(model, PUBLIC, reference="previous", max_clients=2)
    model.head.register_forward_hook(lambda *_: passes.append(1))
    monitor = DriftMonitor(model, PUBLIC, max_clients=2, reference="previous")
    for each in (monitor, expected):
        observe(each, *first)
    scorer = monitor._scorer
    state = monitor._state
    before = to_data(state)
    passes.clear()

    starting = read_start(scorer.backend, start, state.last_global)
    assessment = assess(scorer, state, starting, gather(2, clients, {}, {}))
    assert len(passes) == 3  # the starting model and two clients
    aggregate = read_aggregate(scorer.backend, end, starting, state.last_global)
    after, report = commit(scorer, state, assessment, aggregate)

    assert len(passes) == 4
    assert to_data(state) == before != to_data(after)
    assert report == untimed(observe(expected, start, end, clients, 2))
