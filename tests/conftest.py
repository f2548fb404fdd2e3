import copy
import gc
import hashlib
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from flwr_nmi.metrics import information, representations
from tests.loopback import QUIET

os.environ.update(QUIET)  # before Flower is imported, which reads some of them once

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _quick_garbage_collection():
    """Flower collects garbage for each array that it decodes, which would scan every library."""
    gc.set_threshold(50_000)
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def recorded(function):
    """`function`, run once for the same arguments and replayed from then on."""
    results = {}

    def replay(*arguments):
        key = hashlib.sha256(pickle.dumps(arguments)).digest()
        if key not in results:
            results[key] = function(*arguments)
        return copy.copy(results[key])

    return replay


# Many federations share their first rounds, and so these pure measurements of them.
RECORDED = {
    (module, name): recorded(getattr(module, name))
    for module, name in (
        (representations, "best_partition"),
        (representations, "follow_anchor"),
        (information, "_expected_information"),
    )
}


@pytest.fixture(autouse=True)
def _quick_federations(request, monkeypatch):
    """Their tiny models train almost twice as fast on one thread. Other tests keep several."""
    threads = torch.get_num_threads()
    names = vars(getattr(request, "module", None) or request)
    is_federation = {"Federation", "federate", "run_app"} & names.keys()
    if is_federation or request.node.get_closest_marker("many_rounds"):
        torch.set_num_threads(1)
        for (module, name), replay in RECORDED.items():
            monkeypatch.setattr(module, name, replay)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def run_script():
    """Run a script in a process of its own, in the test's folder, and give its exit code."""
    command = [sys.executable, "-m", "tests.forking"]
    pipe = subprocess.PIPE
    root = Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe, text=True) as server:

        def run(script):
            print(json.dumps([str(Path.cwd()), script]), file=server.stdin, flush=True)
            return int(server.stdout.readline())

        yield run
