"""What a client costs: the accuracy of the clients' average without it, minus that with it."""

from collections.abc import Callable, Mapping, Sequence

import torch

from flwr_nmi.embedding.workers import Embed
from flwr_nmi.measuring.global_models import GlobalModel
from flwr_nmi.measuring.scorer import Scorer
from flwr_nmi.records import UnscorableError
from flwr_nmi.weights.reader import ModelWeights, Weights
from flwr_nmi.weights.tensors import Tensors, averaging_error, same

MOST_COSTED = 10  # a round: each takes a forward pass


def measure_costs(
    scorer: Scorer,
    fetches: Mapping[str, Callable[[], Weights]],
    sizes: Mapping[str, float],
    suspects: Sequence[str],
    start: GlobalModel,
    aggregate: GlobalModel,
) -> dict[str, float]:
    """The average is FedAvg's, weighted by `sizes`, whatever the strategy itself does."""
    base = scorer.base_of(start, aggregate)
    total: Tensors = {}
    own: dict[str, Tensors] = {}
    weight = 0.0
    for name, fetch in fetches.items():
        try:
            weights = scorer.reader.read(fetch(), base, delta=scorer.reader.reads_deltas)
        except UnscorableError:
            continue
        except KeyError:  # a mapping that gives each payload only once
            return {}
        change = _change(weights, base)
        for key, step in change.items():
            total[key] = torch.add(total.get(key, step.new_zeros(())), step, alpha=sizes[name])
        weight += sizes[name]
        if name in suspects:
            own[name] = change

    def accuracy(embed: Embed, without: str | None) -> float | None:
        size, change = (sizes[without], own[without]) if without is not None else (0.0, {})
        steps = {
            key: (all_ - size * change.get(key, 0)) / (weight - size) for key, all_ in total.items()
        }
        moved = {
            key: (base.tensors[key] + s).to(base.tensors[key].dtype) for key, s in steps.items()
        }
        model, known = base.overlaid(moved), aggregate.snapshot
        try:
            if not (known and same(model.tensors, known.weights.tensors, averaging_error(moved))):
                known = embed(model, base)
        except UnscorableError:
            return None
        grade = scorer.runner.grade(known.embedding.output)
        return grade.accuracy if grade else None

    names = [name for name in own if sizes[name] < weight]
    with scorer.runner.workers() as (pool, embed):
        with_all, *without = pool.map(lambda name: accuracy(embed, name), [None, *names])
    pairs = zip(names, without, strict=True)
    return {n: value - with_all for n, value in pairs if value is not None and with_all is not None}


def _change(weights: ModelWeights, base: ModelWeights) -> Tensors:
    sent = ((key, weights.tensors[key]) for key in weights.sent)
    return {
        key: (tensor.float() - base.tensors[key].float()).nan_to_num()  # masks may be infinite
        for key, tensor in sent
        if tensor.is_floating_point()
    }
