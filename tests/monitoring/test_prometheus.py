"""A real Prometheus scrapes a real server, and the dashboard, the alerts and the manual fit it."""

import json
import re
import subprocess
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import pytest
from tritonclient.utils import InferenceServerException

from cases import recorded_calls
from serving import free_addresses, serve

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
DASHBOARD = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]


def get(address, path):
    connection = HTTPConnection(address, timeout=30)
    connection.request("GET", path)
    return connection.getresponse().read().decode()


def api(prometheus, path, **parameters):
    reply = json.loads(get(prometheus, f"/api/v1/{path}?{urlencode(parameters)}"))
    assert reply["status"] == "success", reply
    return reply["data"]


def query(prometheus, expression):
    return api(prometheus, "query", query=expression)["result"]


def traffic(server):
    """An answer, a generation, two failures and a refusal."""
    server.infer("add", recorded_calls("add")[0].inputs)
    connection = HTTPConnection(server.http_address, timeout=30)
    connection.request("POST", "/v1/completions", json.dumps({"model": "text", "prompt": "A"}))
    assert connection.getresponse().status == 200
    for model in ["add", "made-up-by-a-client"]:
        with pytest.raises(InferenceServerException):
            server.infer(model, {})
    connection = HTTPConnection(server.http_address, timeout=30)
    connection.request("POST", "/v2/models/add/infer", headers={"Content-Length": str(1 << 40)})
    assert connection.getresponse().status == 413


@pytest.fixture(scope="module")
def server(binary, repository):
    with serve(binary, repository, "--device", "cpu") as server:
        traffic(server)
        yield server


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    folder, (address, _) = tmp_path_factory.mktemp("prometheus"), free_addresses()
    job = {"job_name": "models", "static_configs": [{"targets": [server.http_address]}]}
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [job],
    }
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    options = [f"--web.listen-address={address}", "--config.file=prometheus.yml"]
    command = ["prometheus", *options, "--storage.tsdb.path=data", "--log.level=warn"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            deadline, scraped = time.monotonic() + 120, False
            while not scraped:
                assert time.monotonic() < deadline, "Prometheus never scraped the server"
                traffic(server)
                time.sleep(0.3)
                # Until it has started, it refuses or answers in plain text.
                with suppress(ConnectionError, json.JSONDecodeError):
                    scraped = query(address, "count_over_time(pteron_ready[1h]) > 3")
            yield address
        finally:
            process.kill()


def test_promtool_accepts_a_scrape(server):
    text = get(server.http_address, "/metrics")
    assert 'pteron_requests_total{model="add",version="1",api="v2_grpc",code="OK"}' in text
    assert "made-up" not in text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_the_manual_lists_exactly_the_metrics_there_are(server):
    scraped = re.findall(r"^# TYPE (\w+)", get(server.http_address, "/metrics"), re.MULTILINE)
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert sorted(scraped) == sorted(re.findall(r"^\| `(pteron_\w+)`", manual, re.MULTILINE))


def filled(expression):
    """As Grafana fills it in, with All chosen everywhere."""
    return re.sub(r"\$(job|instance|model)", ".*", expression).replace("$__rate_interval", "5m")


def test_every_query_of_the_dashboard_has_data(prometheus):
    assert len(QUERIES) > len(DASHBOARD["templating"]["list"])
    for expression in QUERIES:
        series = query(prometheus, filled(expression).replace(" or vector(0)", ""))
        assert any(one["value"][1] != "NaN" for one in series), expression


def test_every_legend_and_variable_of_the_dashboard_names_real_labels(prometheus):
    for target in (target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])):
        labels = {key for one in query(prometheus, filled(target["expr"])) for key in one["metric"]}
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels, target
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert api(prometheus, f"label/{label}/values", **{"match[]": filled(selector)})


def test_the_rules_read_real_series_and_only_the_broken_model_alerts(prometheus):
    (group,) = api(prometheus, "rules")["groups"]
    rules = group["rules"]
    for rule in rules:
        assert rule["health"] == "ok", rule
        names = re.findall(r"pteron_\w+", rule["query"])
        assert names
        for name in names:
            assert query(prometheus, name), f"{rule['name']} reads {name}"

    alerts = [alert["labels"] for rule in rules for alert in rule["alerts"]]
    assert [(alert["alertname"], alert["model"]) for alert in alerts] == [
        ("PteronModelFailed", "unsupported")
    ]
