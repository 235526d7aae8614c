"""The manual's Kubernetes manifest, held against the Dockerfile and a real server."""

import json
import re
from pathlib import Path

import yaml

from tests.drop_in.test_flags import serve  # noqa: F401

CHECKOUT = Path(__file__).parents[2]
MANIFEST = re.search("```yaml(.*?)```", (CHECKOUT / "docs/deployment.md").read_text(), re.S)[1]
POD = next(yaml.safe_load_all(MANIFEST))["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


def test_the_probes_pass_without_a_key(server):
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server.send(CONTAINER[probe]["httpGet"]["path"], key="none")[0] == 200


def test_the_pod_serves_on_its_port_with_a_key_and_time_to_drain(serve, monkeypatch):  # noqa: F811
    dockerfile = (CHECKOUT / "Dockerfile").read_text()
    _, command = json.loads(re.search("^ENTRYPOINT (.*)", dockerfile, re.M)[1])
    monkeypatch.setenv(*re.search(r"(STATELINE_\w+)=(\S+)", dockerfile).groups())
    monkeypatch.setenv(CONTAINER["env"][0]["name"], "secret")
    http = serve(" ".join(CONTAINER["args"]), command).http  # only parsed: nothing listens
    assert (http.host, http.port) == ("0.0.0.0", CONTAINER["ports"][0]["containerPort"])
    assert http.api_key == ["secret"]
    pause = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pause + http.shutdown_timeout + 30 <= POD["terminationGracePeriodSeconds"]
