"""Run the whole study and print its tables."""

import argparse
from pathlib import Path

from benchmarks.tables import machine
from benchmarks.validation.alert_tables import alert_tables
from benchmarks.validation.band_tables import band_tables
from benchmarks.validation.noise import noise_table, noise_trial
from benchmarks.validation.runner import run_all, setups
from benchmarks.validation.trials import REPORTED_SEEDS, TUNING_SEEDS, alert_trial, band_trial
from flwr_nmi.findings.calibration.splits import SKEWS


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.validation", description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="use the tuning seeds and faults")
    parser.add_argument(
        "--cache",
        type=Path,
        default="runs/validation",
        help="finished trials, which are not run again; delete it after changing the code",
    )
    arguments = parser.parse_args()
    seeds = TUNING_SEEDS if arguments.tuning else REPORTED_SEEDS

    bands = run_all(band_trial, setups(SKEWS.values(), seeds), arguments.cache)
    alerts = run_all(alert_trial, setups((None, 0.5), seeds), arguments.cache)
    full = [setup for setup in setups((None, 0.5), seeds) if setup.sampled == setup.clients]
    noise = run_all(noise_trial, full, arguments.cache)
    print(
        machine(), *band_tables(bands), *alert_tables(alerts, bands), noise_table(noise), sep="\n"
    )


if __name__ == "__main__":
    main()
