"""The paging snippets of docs/trackers.md, against the real libraries, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from flwr_nmi import ClientScore, Status
from tests.support import net, observe, one_round, recipe

pytestmark = pytest.mark.engine


@pytest.fixture
def receiver(monkeypatch):
    """A server of the test's own. It answers with its `refusals` first, then keeps the `bodies`."""
    got = SimpleNamespace(bodies=[], refusals=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status = got.refusals.pop(0) if got.refusals else 200
            got.bodies += [body] * (status == 200)
            self.send_response(status)
            self.end_headers()

        def do_PUT(self):
            self.do_POST()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        got.url = f"http://127.0.0.1:{server.server_port}"
        yield got
        server.shutdown()


def with_failing_clients(heading, **given):
    names = recipe(heading, "docs/trackers.md", model=net(), **given)
    down = {
        "<!channel>": ClientScore(Status.FAILED, "the disk is on fire"),
        "@channel": ClientScore(Status.FAILED, "``` [help](http://127.0.0.1/)"),
    }
    for number in (1, 2, 3):
        observe(names["monitor"], *one_round(net()), number, reported=down if number > 1 else {})
    return names


@pytest.mark.parametrize("refusals", [[], [429], [404]])
def test_a_chat_webhook_gets_each_alert_once_as_text(receiver, refusals, caplog):
    receiver.refusals += refusals
    with_failing_clients("A chat webhook", webhook_url=f"{receiver.url}/secret")
    (text,) = (json.loads(body)["text"] for body in receiver.bodies)
    assert "&lt;!channel&gt; has failed since round 2: the disk is on fire" in text
    assert (text.count("Round 2"), text.count("```")) == (2, 2)
    assert not set(text) & set("@[]")
    assert ("HTTPError" in caplog.text) is (404 in refusals)
    assert "secret" not in caplog.text


def test_prometheus_has_the_death_before_the_process_exits(receiver):
    from prometheus_client.parser import text_string_to_metric_families

    def last_push():
        families = text_string_to_metric_families(receiver.bodies[-1].decode())
        return {sample.labels["figure"]: sample.value for f in families for sample in f.samples}

    monitor = recipe("Prometheus", "docs/trackers.md", model=net(), gateway=receiver.url)["monitor"]
    observe(monitor, *one_round(net()))
    assert (last_push()["nmi-health"], last_push()["nmi-scored"]) == (1, 3)
    monitor.record_end(OSError("the disk is on fire"))
    assert last_push()["nmi-health"] == 2


def test_opentelemetry_exports_what_the_last_round_measured(receiver):
    from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2

    def exported(body):
        request = metrics_service_pb2.ExportMetricsServiceRequest.FromString(body)
        scopes = (scope for each in request.resource_metrics for scope in each.scope_metrics)
        return {m.name: point for s in scopes for m in s.metrics for point in m.gauge.data_points}

    names = with_failing_clients("OpenTelemetry", endpoint=f"{receiver.url}/v1/metrics")
    names["monitor"].record_missed(4, Status.FAILED, "nobody came")
    names["provider"].shutdown()
    exports = list(map(exported, receiver.bodies))
    assert [each["nmi-health"].as_int for each in exports][:3] == [1, 2, 2]
    assert ["nmi-mean" in each for each in exports] == [True] * 3 + [False] * 2
