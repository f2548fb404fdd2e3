"""The paging snippets of docs/trackers.md, against the real libraries, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import urlopen

import pytest

from flwr_nmi import ClientScore, Status
from tests.support import net, observe, one_round, recipe

pytestmark = pytest.mark.engine


@pytest.fixture
def receiver(monkeypatch):
    """The address of a server of the test's own, and the bodies that were posted to it."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def with_a_failing_client(heading, **given):
    names = recipe(heading, "docs/trackers.md", model=net(), **given)
    down = {"<!channel>": ClientScore(Status.FAILED, "the disk is on fire")}
    for number in (1, 2, 3):
        observe(names["monitor"], *one_round(net()), number, reported=down if number > 1 else {})
    return names


def test_a_chat_webhook_gets_each_alert_once_as_text(receiver):
    url, bodies = receiver
    with_a_failing_client("A chat webhook", webhook_url=url)
    (text,) = (json.loads(body)["text"] for body in bodies)
    assert "&lt;!channel&gt; reads failed since round 2: the disk is on fire" in text


def test_prometheus(monkeypatch):
    from prometheus_client.parser import text_string_to_metric_families

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = with_a_failing_client("Prometheus", port=0)["server"]
    with urlopen(f"http://127.0.0.1:{server.server_port}/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    server.shutdown()
    values = {
        s.labels["figure"]: s.value for f in families for s in f.samples if s.name == "flwr_nmi"
    }
    assert (values["nmi-health"], values["nmi-scored"]) == (2, 3)


def test_opentelemetry(receiver):
    from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2

    url, bodies = receiver
    with_a_failing_client("OpenTelemetry", endpoint=f"{url}/v1/metrics")["provider"].shutdown()
    requests = map(metrics_service_pb2.ExportMetricsServiceRequest.FromString, bodies)
    scopes = (
        scope for r in requests for each in r.resource_metrics for scope in each.scope_metrics
    )
    health = [m.gauge.data_points[0] for s in scopes for m in s.metrics if m.name == "nmi-health"]
    assert [point.as_int for point in health][:3] == [1, 2, 2]
