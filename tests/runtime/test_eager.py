"""The app's compiled code is as it was after the monitor has run its own copy."""

import pytest
import torch
from torch import nn

from flwr_nmi import DriftMonitor
from tests.backend.cases import nudged
from tests.support import PUBLIC, Custom, net


def submodule(compiler):
    return nn.Sequential(compiler(Custom(lambda m, x: m.a(x).tanh(), a=nn.Linear(64, 64))), net())


def helper(compiler):
    squash = compiler(lambda x: x.tanh() * 2)
    return Custom(lambda m, x: m.rest(squash(m.a(x))), a=nn.Linear(64, 64), rest=net())


def decorated(compiler):
    class Decorated(nn.Linear):
        @compiler
        def forward(self, x):
            return nn.functional.linear(x, self.weight, self.bias).tanh()

    return nn.Sequential(Decorated(64, 64), net())


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("build", [submodule, helper, decorated])
def test_compiled_code_stays_compiled_and_is_not_compiled_for_us(build, fullgraph):
    torch._dynamo.reset()
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    model = build(torch.compile(backend=backend, fullgraph=fullgraph))
    monitor = DriftMonitor(model, PUBLIC, strict=True)
    assert monitor.score(nudged(model).state_dict(), model.state_dict()).nmi < 1
    assert runs == []
    model(PUBLIC).sum().backward()
    assert runs == [1]


def test_scoring_a_plain_model_leaves_the_compilers_stance_alone(monkeypatch):
    torch._dynamo.reset()
    model = net()
    monitor = DriftMonitor(model, PUBLIC, strict=True)
    monkeypatch.setattr(torch.compiler, "set_stance", lambda _: pytest.fail("it was changed"))
    assert monitor.score(nudged(model).state_dict(), model.state_dict()).nmi < 1
