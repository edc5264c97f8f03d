"""The chart in a real control plane, with its pods run by the stand-in kubelet."""

import json
import shutil
import ssl
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import jwt
import pytest
import trustme
import yaml
from cryptography.hazmat.primitives.asymmetric import ec

from loopback import eventually, output, request

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "models/digits"
KEY = "a-key-with-every-right"


def classify(release, port, model="digits", *flags, key=None):
    """What the model at a gRPC port makes of the sample, which is a 7."""
    scheme = "https" if flags else "http"
    command = ["run", model, DIGITS / "sample.json", f"--server={scheme}://127.0.0.1:{port}"]
    environment = {"PTERON_API_KEY": key} if key else {}
    text = output(release.kubelet.binary, *command, *flags, environment=environment)
    return text.split('top labels: "')[1][0]


def memory_caps(pod):
    lines = request(pod.port("monitor"), "/metrics").text.splitlines()
    caps = (line for line in lines if line.startswith("pteron_device_memory_limit_bytes{"))
    return {line.split('"')[1]: int(float(line.split()[-1])) >> 20 for line in caps}


def add_claim(release, folder):
    terms = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    volume = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}, **terms}
    claim = {"volumeName": release.namespace, "resources": {"requests": {"storage": "1Gi"}}}
    manifest = {"metadata": {"name": release.namespace}, "spec": volume}
    release.cluster.send("POST", "/api/v1/persistentvolumes", manifest)
    release.create("persistentvolumeclaims", "models", spec=claim | terms)
    return {"persistentVolumeClaim": {"claimName": "models"}}


@pytest.mark.parametrize(
    ("gpus", "device", "node", "image"),
    [(0, "cpu", "cpu-node", "example:0.1.0"), (2, "cuda:1", "gpu-node", "example:0.1.0-cuda")],
    ids=["cpu", "gpu"],
)
def test_it_installs_upgrades_and_rolls_back(release, gpus, device, node, image):
    def apply(replicas, memory):
        config = {"device": [f"{device},memory={memory}MiB"]}
        release.apply(replicaCount=replicas, gpu={"count": gpus}, config=config)

    def caps():
        assert classify(release, release.port(8001)) == "7"
        return [memory_caps(pod)[device] for pod in release.pods]

    apply(replicas=1, memory=100)
    (pod,) = release.pods
    assert (pod.manifest["spec"]["nodeName"], pod.container["image"]) == (node, image)
    assert int(pod.container["resources"]["limits"].get("nvidia.com/gpu", 0)) == gpus
    assert caps() == [100]
    assert "Succeeded" in release.helm("test", "pteron")

    apply(replicas=2, memory=200)
    assert caps() == [200, 200]

    release.helm("rollback", "pteron")
    release.wait()
    assert caps() == [100]

    release.helm("uninstall", "pteron")
    eventually(lambda: all(pod.process.poll() is not None for pod in release.history))
    assert {pod.process.returncode for pod in release.history} == {0}


def test_a_gpu_pod_computes_on_its_gpu_or_else_exits_and_leaves_the_old_pod_serving(release):
    notes = release.apply(gpu={"count": 1})
    assert "WARNING" in notes
    (old,) = release.pods
    assert set(memory_caps(old)) == {"cuda:0", "cpu"}
    assert any('"digits"' in line and '"cuda:0"' in line for line in old.log.splitlines())
    assert any(file.is_file() for file in old.mounts["/var/cache"].rglob("*"))

    hidden = [{"name": "CUDA_VISIBLE_DEVICES", "value": ""}]
    release.apply(wait=False, gpu={"count": 1}, extraEnv=hidden)
    new = eventually(lambda: release.history[1:])[0]
    assert new.process.wait(60) == 1
    assert "cuda" in new.log.lower()
    assert release.pods == [old]
    assert classify(release, release.port(8001)) == "7"


def test_helm_test_fails_when_no_pod_is_ready(release):
    release.apply(wait=False, config={"max_queu": 5})
    (pod,) = eventually(lambda: release.history)
    assert pod.process.wait(60) == 1
    assert "max_queu" in pod.log
    with pytest.raises(RuntimeError, match=r"Phase: +Failed"):
        release.helm("test", "pteron")


def test_a_bad_upgrade_does_not_reach_a_pod_that_replaces_an_old_one(release):
    release.apply()
    (old,) = release.pods
    release.apply(wait=False, config={"max_queu": 5})
    assert eventually(lambda: release.history[1:])[0].process.wait(60) == 1

    release.kubectl("delete", "pod", old.name)
    eventually(lambda: release.pods)
    assert classify(release, release.port(8001)) == "7"


def test_the_namespace_refuses_a_pod_that_is_not_restricted(release):
    release.apply(wait=False, securityContext={"allowPrivilegeEscalation": True})
    eventually(lambda: "violates PodSecurity" in str(release.get("deployment/pteron")["status"]))
    assert release.history == []


def test_a_stopping_pod_turns_unready_and_answers_until_the_delay_has_passed(release):
    release.apply(drain={"delaySeconds": 600, "timeoutSeconds": 7})
    (pod,) = release.pods
    assert pod.manifest["spec"]["terminationGracePeriodSeconds"] > 607

    release.kubectl("delete", "pod", pod.name, "--wait=false")
    eventually(lambda: pod.probe("readiness") != 200)
    assert pod.probe("readiness") is not None
    assert pod.probe("liveness") == 200
    assert classify(release, pod.port("grpc")) == "7"


def test_models_come_from_a_folder_of_a_volume(release, tmp_path):
    shutil.copytree(DIGITS, tmp_path / 'team "a"/prod/handwriting')
    models = {"volume": add_claim(release, tmp_path), "path": 'team "a"/prod'}
    release.apply(models=models, service={"ports": {"grpc": 443, "http": 80}})
    assert classify(release, release.port(443), "handwriting") == "7"
    assert request(release.port(80), "/v2/models/handwriting/ready").status == 200
    assert "Succeeded" in release.helm("test", "pteron")


@contextmanager
def empty_bucket():
    """Yields a mock S3 endpoint, and the path and authorization of each request to it."""
    seen = []

    class Listing(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["authorization"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<ListBucketResult></ListBucketResult>")

    with HTTPServer(("127.0.0.1", 0), Listing) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def test_an_object_store_is_listed_with_the_credentials_of_a_secret(release):
    credentials = {"AWS_ACCESS_KEY_ID": "the-key-id", "AWS_SECRET_ACCESS_KEY": "the-secret"}
    release.create("secrets", "store", stringData=credentials)
    with empty_bucket() as (endpoint, seen):
        release.apply(
            models={"url": "s3://bucket/prod"},
            config={"poll": 0},
            extraEnvFrom=[{"secretRef": {"name": "store"}}],
            extraEnv=[
                {"name": "AWS_ENDPOINT", "value": endpoint},
                {"name": "AWS_ALLOW_HTTP", "value": "true"},
            ],
        )
    path, authorization = seen[0]
    assert path.startswith("/bucket?")
    assert "prefix=prod" in path
    assert "Credential=the-key-id/" in authorization


@pytest.mark.parametrize("mutual", [False, True], ids=["tls", "mutual-tls"])
def test_probes_metrics_and_helm_test_work_under_tls_and_authentication(release, tmp_path, mutual):
    authority, callers = trustme.CA(), trustme.CA()
    server, caller = authority.issue_cert("127.0.0.1"), callers.issue_cert("caller")
    files = {
        "ca": authority.cert_pem,
        "cert": caller.cert_chain_pems[0],
        "key": caller.private_key_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(str(tmp_path / name))
    anonymous, known = (ssl.create_default_context(cafile=tmp_path / "ca") for _ in range(2))
    known.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    flags = [f"--tls-{name}={tmp_path / name}" for name in files]

    certificate = {
        "tls.crt": server.cert_chain_pems[0].bytes().decode(),
        "tls.key": server.private_key_pem.bytes().decode(),
    }
    keys = {"api-key": f"{KEY}\n", "keys": '[app]\nkey = "a-key-for-inference"\n'}
    release.create("secrets", "certificate", type="kubernetes.io/tls", stringData=certificate)
    release.create("secrets", "callers", stringData={"ca.crt": callers.cert_pem.bytes().decode()})
    release.create("secrets", "keys", stringData=keys)
    notes = release.apply(
        tls={"secretName": "certificate", "clientCA": {"secretName": "callers" if mutual else ""}},
        auth={"apiKey": {"secretName": "keys"}, "apiKeys": {"secretName": "keys", "key": "keys"}},
    )
    assert "WARNING" not in notes

    (pod,) = release.pods
    assert [pod.probe(kind) for kind in ("startup", "liveness", "readiness")] == [200] * 3
    assert "pteron_model_loaded" in request(release.port(8002, "pteron-headless"), "/metrics").text
    assert "Succeeded" in release.helm("test", "pteron")

    for key in (KEY, "a-key-for-inference"):
        assert classify(release, release.port(8001), "digits", *flags, key=key) == "7"
    with pytest.raises(RuntimeError, match=r"(?i)unauthenticated|credential"):
        classify(release, release.port(8001), "digits", *flags)

    def status(tls, key):
        headers = {"authorization": f"Bearer {key}"}
        return request(release.port(8000), "/v2/models/digits", headers=headers, tls=tls).status

    assert status(known, KEY) == 200
    assert status(known, "a-key-that-nobody-has") == 401
    assert status(anonymous, KEY) == (None if mutual else 200)
    assert status(None, KEY) != 200
    assert KEY not in release.helm("get", "all", "pteron") + pod.log


def test_tokens_are_checked_against_a_mounted_key_set(release):
    key = ec.generate_private_key(ec.SECP256R1())
    public = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "one"}
    release.create("configmaps", "jwks", data={"jwks.json": json.dumps({"keys": [public]})})
    release.apply(
        config={"jwks": "/jwks/jwks.json", "jwt_issuer": "issuer", "jwt_audience": "pteron"},
        extraVolumes=[{"name": "jwks", "configMap": {"name": "jwks"}}],
        extraVolumeMounts=[{"name": "jwks", "mountPath": "/jwks"}],
    )
    claims = {"iss": "issuer", "aud": "pteron", "sub": "phone", "exp": int(time.time()) + 3600}
    token = jwt.encode(claims, key, "ES256", headers={"kid": "one"})
    assert classify(release, release.port(8001), key=token) == "7"
    assert request(release.port(8000), "/v2/models/digits").status == 401


def test_the_budget_lets_one_pod_be_evicted_at_a_time(release):
    release.apply(replicaCount=2)
    eventually(lambda: release.get("pdb/pteron")["status"]["disruptionsAllowed"] == 1)

    def evict(pod):
        path = f"/api/v1/namespaces/{release.namespace}/pods/{pod.name}/eviction"
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        return release.cluster.call("POST", path, eviction).status

    # Cordoned, as in a drain, so that no replacement starts between the two.
    release.kubectl("cordon", "cpu-node")
    try:
        assert [evict(pod) for pod in release.pods] == [201, 429]
    finally:
        release.kubectl("uncordon", "cpu-node")


def test_the_optional_objects_are_accepted_and_lead_to_the_server(release):
    values = {
        "autoscaling": {"enabled": True, "targetCPUUtilizationPercentage": 80},
        "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        "networkPolicy": {"enabled": True, "apiFrom": [{"namespaceSelector": {}}]},
        "httpRoute": {
            "enabled": True,
            "parentRefs": [{"name": "gateway"}],
            "hostnames": ["models.example.com"],
        },
        "service": {"type": "LoadBalancer", "ports": {"grpc": 9001, "http": 9000}},
    }
    notes = release.apply(**values)
    assert "metricsFrom is empty" in notes
    assert "apiFrom is empty" not in notes
    eventually(lambda: len(release.pods) == 2)

    # An upgrade leaves the number of replicas to the autoscaler.
    release.kubectl("scale", "deployment/pteron", "--replicas=3")
    release.apply(**values)
    assert release.get("deployment/pteron")["spec"]["replicas"] == 3

    rules = release.get("httproute/pteron")["spec"]["rules"]
    assert [rule["timeouts"] for rule in rules] == [{"request": "0s"}] * 3
    routes = {
        rule["matches"][0]["path"]["value"]: release.port(backend["port"], backend["name"])
        for rule in rules
        for backend in rule["backendRefs"]
    }
    assert classify(release, routes["/"]) == "7"
    assert request(routes["/v2"], "/v2/models/digits/ready").status == 200
    assert request(routes["/v1"], "/v1/models").status == 200
    assert "pteron_" not in request(routes["/"], "/metrics").text

    monitor = release.get("servicemonitor/pteron")["spec"]
    (service,) = (
        service
        for service in release.get("services")["items"]
        if monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    (endpoint,) = monitor["endpoints"]
    (port,) = (
        port["port"] for port in service["spec"]["ports"] if port["name"] == endpoint["port"]
    )
    scrape = request(release.port(port, service["metadata"]["name"]), endpoint["path"]).text

    (rule,) = yaml.safe_load((ROOT / "deploy/prometheus-adapter.yaml").read_text())["rules"][
        "custom"
    ]
    metric = release.get("hpa/pteron")["spec"]["metrics"][0]["pods"]["metric"]["name"]
    assert rule["name"]["as"] == metric
    assert f"\n{rule['seriesQuery'].split('{')[0]}{{" in scrape


def test_the_kserve_runtime_is_restricted_and_serves_its_mount(release, tmp_path):
    release.kubectl("create", "--filename", ROOT / "deploy/kserve.yaml")
    (container,) = release.get("servingruntime/pteron")["spec"]["containers"]

    # What KServe makes of the runtime and a pvc:// storageUri.
    shutil.copytree(DIGITS, tmp_path / "handwriting")
    spec = {
        "automountServiceAccountToken": False,
        "containers": [container | {"volumeMounts": [{"name": "m", "mountPath": "/mnt/models"}]}],
        "volumes": [{"name": "m", **add_claim(release, tmp_path)}],
    }
    eventually(lambda: release.get("serviceaccounts")["items"])
    release.create("pods", "predictor", spec=spec)
    (pod,) = eventually(lambda: [pod for pod in release.history if pod.ready])
    assert classify(release, pod.port(9000), "handwriting") == "7"
    assert request(pod.port(8080), "/v2/models/handwriting/ready").status == 200
