"""How long the commands take on a small log and on a very large one."""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import models
from benchmarks.tables import machine, table
from benchmarks.timing import race
from flwr_nmi import ClientScore, DriftMonitor, Status, band, read_log


def synthetic_log(folder: Path, clients: int, rounds: int, participation: float = 1.0) -> Path:
    """Log invented scores, with a few errors and one client in 100 that goes bad half-way."""
    rng = random.Random(0)
    torch.manual_seed(0)
    model = models.mlp(inputs=8)
    weights = model.state_dict()
    monitor = DriftMonitor(model, torch.randn(100, 8), log_dir=folder, strict=True)
    offsets = [rng.lognormvariate(0, 0.25) for _ in range(clients)]

    def score(client: int, number: int) -> ClientScore:
        if rng.random() < 0.005:
            return ClientScore(Status.FAILED, "connection lost")
        is_bad = client % 100 == 1 and number > rounds // 2
        drift = (0.08 + 0.5 / (number + 1)) * offsets[client] * rng.lognormvariate(0, 0.1)
        drift = min(drift * (5 if is_bad else 1), 0.95)
        nmi = 1 - drift
        turn = rng.gauss(0.9 if is_bad else -0.3, 0.02)
        return ClientScore(
            Status.OK,
            num_examples=500,
            band=band(nmi),
            skew=round(drift / 3, 5),
            prediction_nmi=nmi**2,
            nmi=nmi,
            ami=nmi**1.1,
            cka=1 - drift**2,
            update_norm=4 * drift,
            first_layer_share=round(drift / 2, 5),
            output_shift=drift / 3,
            unexplained_shift=round(drift / 5, 5),
            entropy_change=round(drift / 9, 5),
            reversal=turn,
            harm=0.5 if is_bad else round(-drift / 4, 5),
        )

    for number in range(1, rounds + 1):
        sampled = (client for client in range(clients) if rng.random() < participation)
        scores = {f"partition-{client}": score(client, number) for client in sampled}
        monitor.observe(number, weights, {}, previous_weights=weights, reported=scores)
    monitor.record_end()
    assert monitor.log_path
    return monitor.log_path


def in_a_browser(path: Path) -> list[str]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        steps: list[tuple[Callable[[], object], str]] = [
            (lambda: page.goto(path.resolve().as_uri()), ".chart .heatmaplayer"),
            (lambda: page.get_by_label("Search clients").fill("partition-7"), "tbody button"),
            (lambda: page.locator(".clients tbody button").first.click(), "dialog .cartesianlayer"),
        ]
        times = []
        for act, result in steps:
            started = time.perf_counter()
            act()
            page.wait_for_selector(result, state="attached")
            times.append(f"{time.perf_counter() - started:.2f} s")
    return times


def run_command(name: str, *arguments: str) -> None:
    """A command that fails must not pass for a quick one. `check` exits with its verdict."""
    command = [sys.executable, "-m", "flwr_nmi", name, *arguments]
    done = subprocess.run(command, stdout=subprocess.DEVNULL)
    if not (name == "check" and done.returncode in (3, 4)):
        done.check_returncode()


def reading_ratio(log: Path) -> float:
    """`read_log` beside `json.loads` on the same lines, which it cannot do without."""
    lines = log.read_text().splitlines()
    calls: dict[str, Callable[[], object]] = {
        "ours": partial(read_log, log),
        "json": lambda: [json.loads(line) for line in lines],
    }
    seconds = race(calls, repeats=3)
    return seconds["ours"] / seconds["json"]


def measure(folder: Path, clients: int, rounds: int) -> list[str]:
    log = synthetic_log(folder, clients, rounds)
    page = folder / "report.html"
    commands = {"show": [], "check": [], "export": [], "report": ["-o", str(page)]}
    calls = {
        name: partial(run_command, name, str(log), *options) for name, options in commands.items()
    }
    times = (f"{seconds:.2f} s" for seconds in race(calls, repeats=3).values())
    sizes = [f"{path.stat().st_size / 1e6:.2f} MB" for path in (log, page)]
    return [
        f"{clients:,} clients, {rounds} rounds",
        sizes[0],
        f"{reading_ratio(log):.1f}x",
        *times,
        sizes[1],
        *in_a_browser(page),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [measure(Path(scratch), *size) for size in ((10, 20), (1_000, 200))]
    columns = [
        "log",
        "its size",
        "read_log, of json.loads",
        "show",
        "check",
        "export",
        "report",
        "report's size",
    ]
    columns += ["page opens", "search", "client opens"]
    print(machine(), table("Views", columns, rows), sep="\n")
