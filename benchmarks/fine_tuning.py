"""Fine-tune published models in a sound federation, a skewed one, and one with a faulty client."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import models
from benchmarks.data import Samples, fashion_mnist
from benchmarks.tables import machine, table
from benchmarks.validation.runner import run_all
from flwr_nmi import DriftMonitor

_CLIENTS = 4
_ROUNDS = 7
_ONSET = 5
_BATCH = 16
_TOKENS = 20
_TOPICS = 4
_RUNS = ("sound", "skewed", "faulty")


@dataclass(frozen=True)
class App:
    """Each client draws `samples` from `data`. `spoil` is the fault.

    `public` gives the monitor's data from the first rows. `noise` is a stand-in for them.
    """

    model: nn.Module
    data: Samples
    loss: Callable[[Tensor, Tensor], Tensor]
    spoil: Callable[[Tensor, Tensor], Samples]
    public: Callable[[Tensor, Tensor], Any]
    rate: float
    samples: int
    public_rows: int
    noise: Any = None


def minilm() -> App:
    from transformers import AutoModelForSequenceClassification

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=_TOPICS)
    return App(
        model,
        _passages(name),
        lambda x, y: model(x, labels=y).loss,
        lambda x, y: (x, (y + 1) % _TOPICS),
        lambda x, y: {"input_ids": x, "labels": y},
        rate=1e-4,
        samples=64,
        public_rows=160,
        noise={"input_ids": torch.randint(1_000, 20_000, (100, _TOKENS))},
    )


def distilgpt2() -> App:
    import peft
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    lora = peft.LoraConfig(task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora)
    return App(
        model,
        _passages(name),
        lambda x, _: model(x, labels=x).loss,
        lambda x, y: (x + 1, y),  # as from another tokenizer
        lambda x, _: {"input_ids": x, "labels": x},
        rate=1e-2,
        samples=16,
        public_rows=40,
    )


def resnet18() -> App:
    import timm

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=10)
    images, labels = fashion_mnist("t10k")
    return App(
        model,
        (images.repeat(1, 3, 1, 1), labels),
        lambda x, y: nn.functional.cross_entropy(model(x), y),
        lambda x, y: (x, 9 - y),
        lambda x, y: (x, y),
        rate=1e-3,
        samples=128,
        public_rows=300,
    )


APPS = {"MiniLM": minilm, "distilgpt2 with LoRA": distilgpt2, "ResNet-18": resnet18}


def _passages(name: str) -> Samples:
    """Passages from the longest topics of Python's reference manual, each labelled by its topic."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [" ".join(text.split()) for text in sorted(topics.values(), key=len)[-_TOPICS:]]
    tokens = [torch.tensor(tokenizer(text)["input_ids"]) for text in texts]
    parts = [each.unfold(0, _TOKENS, _TOKENS)[:200] for each in tokens]
    labels = torch.cat([torch.full([len(part)], label) for label, part in enumerate(parts)])
    order = torch.randperm(len(labels))
    return torch.cat(parts)[order], labels[order]


def federate(job: tuple[str, str]) -> list[str]:
    torch.manual_seed(0)
    app = APPS[job[0]]()
    run = job[1]
    public = app.public(*(part[: app.public_rows] for part in app.data))
    monitors = [DriftMonitor(app.model, public, strict=True)]
    if app.noise and run != "faulty":
        monitors.append(DriftMonitor(app.model, app.noise, stand_in=True, strict=True))
    x, y = (part[app.public_rows :] for part in app.data)
    alpha = torch.full([int(y.max()) + 1], 0.3 if run == "skewed" else 1e4)
    mixes = torch.distributions.Dirichlet(alpha).sample([_CLIENTS])
    held = [torch.multinomial(mix[y] + 1e-9, app.samples) for mix in mixes]
    state = _sent(app.model)
    for number in range(1, _ROUNDS + 1):
        replies = {}
        for client, rows in enumerate(held):
            is_faulty = run == "faulty" and client == 1 and number >= _ONSET
            data = app.spoil(x[rows], y[rows]) if is_faulty else (x[rows], y[rows])
            replies[f"c{client}"] = _train(app, state, *data)
        start = state
        state = models.average(list(replies.values()), [1] * _CLIENTS)
        for monitor in monitors:
            monitor.observe(number, state, replies, previous_weights=start)
    return [*job, "; with noise: ".join(map(_outcome, monitors))]


def _sent(model: nn.Module) -> models.State:
    frozen = {
        name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad
    }
    return {name: t.clone() for name, t in model.state_dict().items() if name not in frozen}


def _train(app: App, state: models.State, x: Tensor, y: Tensor) -> models.State:
    app.model.train().load_state_dict(state, strict=False)
    optimizer = torch.optim.Adam([p for p in app.model.parameters() if p.requires_grad], app.rate)
    for rows in torch.randperm(len(y)).split(_BATCH):
        app.loss(x[rows], y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return _sent(app.model)


def _outcome(monitor: DriftMonitor) -> str:
    first: dict[str, int] = {}
    for report in monitor.history:
        for problem in report.problems:
            level = "confirmed" if problem.confirmed else "suspected"
            first.setdefault(f"{problem.client or 'the run'} {level}", report.round)
    last = monitor.history[-1]
    figures = {"accuracy": last.accuracy, **last.figures, "skew": last.skew}
    said = [f"{what} in round {number}" for what, number in first.items()] or ["no problem"]
    said.append(last.band or "no band")
    return ", ".join([*said, *(f"{k} {v:.2f}" for k, v in figures.items() if v is not None)])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("--only", choices=APPS, nargs="+", default=list(APPS))
    jobs = [(name, run) for name in parser.parse_args().only for run in _RUNS]
    rows = run_all("fine-tuning", federate, jobs)
    print(machine(), table("Pretrained models", ["model", "run", "outcome"], rows), sep="\n")


if __name__ == "__main__":
    main()
