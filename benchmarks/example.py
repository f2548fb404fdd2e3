"""The monitor's share of a whole Flower round, in the example under `flwr run`."""

import re
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.tables import machine, share, table
from flwr_nmi import read_log
from tests.loopback import run_example, server

_NODES = "num-supernodes=10 client-resources-num-cpus=1 init-args-num-cpus=2"
_SHORT = 2
_LONG = 22


def run_seconds(folder: Path, port: int, rounds: int) -> float:
    config = f"log-dir='{folder}/logs' num-server-rounds={rounds}"
    output = run_example(folder / "user", port, config, "--federation-config", _NODES)
    found = re.search(r"finished in ([\d.]+)s", output)
    assert found, output
    return float(found[1])


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with server(folder / "link", "flower-superlink", "--simulation") as port:
            short, long = (run_seconds(folder, port, rounds) for rounds in (_SHORT, _LONG))
        monitor = fmean(report.seconds for report in read_log(folder / "logs")[_SHORT:])
    whole = (long - short) / (_LONG - _SHORT)  # the difference leaves out Ray's start-up
    row = [f"{whole:.2f} s", f"{monitor:.3f} s", share(monitor / whole, 1)]
    print(machine(), table("The example", ["whole round", "monitor", "share"], [row]), sep="\n")


if __name__ == "__main__":
    main()
