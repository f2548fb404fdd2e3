"""Apps that send part of a model, and clients that score themselves."""

import copy
import math

import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flwr_nmi import DriftMonitor, NMIStrategy, Status, nmi_mod
from flwr_nmi.rounds.state import scoring_fingerprint
from tests.flower.apps import message_app, start
from tests.support import PUBLIC, net, recipe, signals


def last_report(monitor, app, arrays):
    start(NMIStrategy(FedAvg(fraction_evaluate=0.0), monitor), app, arrays)
    return monitor.history[-1]


def assert_all_scored(report):
    assert report.counts == {"ok": 3}, report
    assert 0 < report.nmi_min < report.nmi_max
    assert report.nmi < 1


def test_fedbn():
    model = net(batch_norm=True)
    app = message_app(model, send=lambda s, _: {k: v for k, v in s.items() if "body.1" not in k})
    monitor = recipe("FedBN, FedPer and other partial payloads", model=model)["monitor"]
    assert_all_scored(last_report(monitor, app, model.state_dict()))


def test_head_only():
    model = net()
    model.body.requires_grad_(False)
    app = message_app(model, send=lambda s, _: {k: v for k, v in s.items() if "head" in k})
    assert_all_scored(last_report(DriftMonitor(model, PUBLIC), app, model.state_dict()))
    blind = last_report(DriftMonitor(model, PUBLIC, layer="body"), app, model.state_dict())
    assert (blind.status, blind.nmi) == (Status.NOT_MEASURABLE, None)
    assert_all_scored(
        last_report(recipe("Head only", model=model)["monitor"], app, model.state_dict())
    )


def test_lora_with_real_peft():
    import peft
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.3, **sizes)
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
    model = peft.get_peft_model(BertForSequenceClassification(config), lora)
    ids = torch.randint(50, (120, 8))
    mask = (torch.arange(8) < torch.randint(3, 9, (120, 1))).long()
    data = [
        {"input_ids": i, "attention_mask": m, "labels": 0} for i, m in zip(ids, mask, strict=True)
    ]
    app = ClientApp()

    @app.train()
    def train(message, context):
        local = copy.deepcopy(model)
        client = context.node_config["partition-id"]
        peft.set_peft_model_state_dict(local, message.content["arrays"].to_torch_state_dict())
        optimizer = torch.optim.Adam(local.parameters(), 0.05)
        for _ in range(3):
            optimizer.zero_grad()
            local(input_ids=ids, attention_mask=mask, labels=ids[:, client] % 2).loss.backward()
            optimizer.step()
        arrays = ArrayRecord(peft.get_peft_model_state_dict(local))
        return Message(
            RecordDict({"a": arrays, "m": MetricRecord({"num-examples": 1})}), reply_to=message
        )

    adapters = peft.get_peft_model_state_dict(model)
    plain = last_report(DriftMonitor(model, data), app, adapters)
    assert_all_scored(plain)
    as_lists = [[tensor + step for tensor in adapters.values()] for step in (0.1, 0)]
    assert DriftMonitor(model, data).score(*as_lists).status == "ok"
    monitor = recipe("LoRA and other formats", model=model, public_data=data)["monitor"]
    assert_all_scored(last_report(monitor, app, adapters))


def test_clients_that_score_themselves_spare_the_server_their_forward_passes():
    model = net()
    passes = []
    layers = ["body", "output"]
    expected = DriftMonitor(model, PUBLIC, layer=layers, reference="previous")
    last_report(expected, message_app(model), model.state_dict())
    app = message_app(model, [nmi_mod(DriftMonitor(model, PUBLIC, layer=layers))])
    counted = copy.deepcopy(model)
    counted.head.register_forward_hook(lambda *_: passes.append(1))
    monitor = DriftMonitor(counted, PUBLIC, layer=layers)
    passes.clear()
    last_report(monitor, app, model.state_dict())
    assert signals(monitor.history[0].clients) == signals(expected.history[0].clients)
    assert len(passes) == 3  # the initial model and two aggregates


@pytest.mark.parametrize("claim", [{"nmi": 7.0}, {"nmi": math.nan}, {"nmi": "high"}, {}])
def test_a_score_from_a_client_is_checked(claim):
    model = net()
    monitor = DriftMonitor(model, PUBLIC, strict=True, log_dir="logs")
    sent = {"status": "ok", "setup": scoring_fingerprint(monitor.describe())} | claim
    config = {f"flwr-nmi.{key}": value for key, value in sent.items()}
    report = last_report(monitor, message_app(model, config=config), model.state_dict())
    assert (report.counts, report.nmi) == ({"incompatible": 3}, None)
    assert all("is not valid" in score.reason for score in report.clients.values())


def test_a_score_without_a_fingerprint_is_not_trusted():
    model = net()
    app = message_app(model, config={"flwr-nmi.status": "ok", "flwr-nmi.nmi": 0.5})
    report = last_report(DriftMonitor(model, PUBLIC), app, model.state_dict())
    assert report.counts == {"incompatible": 3}
