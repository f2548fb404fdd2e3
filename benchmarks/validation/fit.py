"""Fit the skew's table of weights to the study's tuning runs."""

import argparse
import json
from pathlib import Path

import flwr_nmi.findings
from benchmarks.validation import fit_skew
from benchmarks.validation.runner import Study, add_cache_option

FILE = Path(flwr_nmi.findings.__file__).with_name("skew") / "weights.toml"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.validation.fit", description=__doc__)
    add_cache_option(parser)
    study = Study(parser.parse_args().cache, tuning=True)
    write(fit_skew.fit(study))


def write(model: dict[str, list[float]]) -> None:
    lines = ['outputs = ["clients return", "clients come once"]', "", "[weights]"]
    for feature, weights in model.items():
        if any(round(weight, 3) for weight in weights):
            row = ", ".join(f"{weight:z.3f}" for weight in weights)
            lines.append(f"{json.dumps(feature)} = [{row}]")
    FILE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
