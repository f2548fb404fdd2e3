"""Fit the tables in flwr_nmi/findings/fitted to the study's tuning runs."""

import argparse
import json
from pathlib import Path

import flwr_nmi.findings
from benchmarks.validation import fit_alerts, fit_skew
from benchmarks.validation.runner import Study, add_cache_option
from flwr_nmi.findings.linear import LinearModel

FOLDER = Path(flwr_nmi.findings.__file__).with_name("fitted")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.validation.fit", description=__doc__)
    add_cache_option(parser)
    study = Study(parser.parse_args().cache, tuning=True)
    write("skew", fit_skew.fit(study))
    write("cause", fit_alerts.fit(study))


def write(name: str, model: LinearModel) -> None:
    lines = [f"outputs = {json.dumps(model.outputs)}", "", "[weights]"]
    for feature, weights in zip(model.features, model.weights, strict=True):
        if weights.round(3).any():
            row = ", ".join(f"{weight:z.3f}" for weight in weights)
            lines.append(f"{json.dumps(feature)} = [{row}]")
    (FOLDER / f"{name}.toml").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
