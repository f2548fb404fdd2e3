import os

import pytest
import torch

from tests.loopback import QUIET

os.environ.update(QUIET)  # before Flower is imported, which reads some of them once


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
