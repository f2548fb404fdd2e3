import os

import pytest
import torch
from hypothesis import HealthCheck, settings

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


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _one_thread_for_whole_federations(request):
    """Their tiny models train almost twice as fast so. Other tests keep several workers."""
    threads, names = torch.get_num_threads(), vars(getattr(request, "module", None) or request)
    if {"Federation", "federate", "run_app"} & names.keys():
        torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
