"""Run the whole study and print its tables."""

import argparse

from benchmarks.tables import machine
from benchmarks.validation.apps.quarantine_tables import quarantine_tables
from benchmarks.validation.apps.run_tables import run_fault_tables
from benchmarks.validation.apps.site_tables import site_fault_tables
from benchmarks.validation.apps.split_tables import split_tables
from benchmarks.validation.apps.stand_in_tables import stand_in_tables
from benchmarks.validation.apps.statement_tables import statement_tables
from benchmarks.validation.apps.task_tables import task_tables
from benchmarks.validation.bands.tables import band_tables
from benchmarks.validation.group_tables import group_tables
from benchmarks.validation.noise import noise_tables
from benchmarks.validation.runner import Study, add_cache_option

_TOPICS = {
    "statements": statement_tables,
    "bands": band_tables,
    "groups": group_tables,
    "splits": split_tables,
    "site-faults": site_fault_tables,
    "quarantine": quarantine_tables,
    "run-faults": run_fault_tables,
    "tasks": task_tables,
    "stand-in": stand_in_tables,
    "noise": noise_tables,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.validation", description=__doc__)
    parser.add_argument("--only", choices=_TOPICS, nargs="+", default=list(_TOPICS))
    parser.add_argument("--tuning", action="store_true", help="use the tuning seeds and faults")
    add_cache_option(parser)
    arguments = parser.parse_args()
    study = Study(arguments.cache, arguments.tuning)
    print(machine())
    for topic in arguments.only:
        for text in _TOPICS[topic](study):
            print(text, flush=True)


if __name__ == "__main__":
    main()
