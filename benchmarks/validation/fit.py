"""Fit the networks that read the heterogeneity to the study's tuning runs."""

import argparse
import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import flwr_nmi.findings.heterogeneity
from benchmarks.validation.bands.design import TUNING_SEEDS, draw
from benchmarks.validation.bands.examples import examples_of
from benchmarks.validation.bands.fitting import fit_network
from benchmarks.validation.runner import add_cache_option, run_all
from flwr_nmi.findings.heterogeneity.evidence import Source
from flwr_nmi.findings.heterogeneity.network import Network

FOLDER = Path(flwr_nmi.findings.heterogeneity.__file__).with_name("networks")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.validation.fit", description=__doc__)
    add_cache_option(parser)
    gather = partial(examples_of, parser.parse_args().cache / "bands")
    runs = run_all("tuning runs", gather, [draw(seed) for seed in TUNING_SEEDS])
    for source in Source:
        network = fit_network([each for run in runs for each in run if each.source is source])
        write(source, network)


def write(source: Source, network: Network) -> None:
    lines = ["# Written by: python -m benchmarks.validation.fit"]
    lines += [f"farthest = {network.farthest:.3f}", "layers = ["]
    for layer in network.layers:
        lines += ["  [", *(f"    {_as_list(row, 'z.3f')}," for row in layer), "  ],"]
    lines += ["]", "", "[features]  # each one's mean and standard deviation"]
    for name, *numbers in zip(network.features, network.means, network.deviations, strict=True):
        lines.append(f"{json.dumps(name)} = {_as_list(numbers, 'z.6f')}")
    (FOLDER / f"{source}.toml").write_text("\n".join(lines) + "\n")


def _as_list(numbers: Iterable[float], style: str) -> str:
    return f"[{', '.join(format(number, style) for number in numbers)}]"


if __name__ == "__main__":
    main()
