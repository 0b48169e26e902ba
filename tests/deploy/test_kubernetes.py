"""The manifests on a real API server, under the restricted pod security level.

Its controllers make the pods, which is when that level is enforced. There is no node to run them.
"""

import json
import secrets
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from fedkeel.protocol.credentials import key_text
from tests.support.daemons import answer, wait_until
from tests.support.images import output
from tests.support.paths import ROOT

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]


@pytest.fixture
def kubectl(daemons, inside, tmp_path):
    """The words that run kubectl in a namespace that enforces the restricted level."""
    key, tokens, token = tmp_path / "key.pem", tmp_path / "tokens.csv", secrets.token_hex(16)
    key.write_text(key_text(rsa.generate_private_key(65537, 2048)))
    tokens.write_text(f"{token},admin,admin,system:masters\n")
    daemons.start(*inside, "etcd", "--data-dir", tmp_path / "etcd")
    server = daemons.start(
        *(*inside, "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379"),
        *("--bind-address=127.0.0.1", "--advertise-address=192.0.2.1"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
        *(f"--cert-dir={tmp_path}", f"--token-auth-file={tokens}", "--allow-privileged"),
        *(f"--service-account-{use}-file={key}" for use in ("key", "signing-key")),
        "--service-account-issuer=test",
    )
    server.expect("Serving securely")
    config = f"--kubeconfig={tmp_path / 'kubeconfig'}"
    words = *inside, "kubectl", config, f"--cache-dir={tmp_path / 'cache'}"
    where = "--server=https://127.0.0.1:6443", "--insecure-skip-tls-verify"
    output(*words, "config", "set-cluster", "test", *where)
    output(*words, "config", "set-credentials", "admin", f"--token={token}")
    output(*words, "config", "set-context", "test", "--cluster=test", "--user=admin")
    output(*words, "config", "use-context", "test")
    ready = [*words, "get", "--raw=/readyz"]
    wait_until(lambda: subprocess.run(ready, capture_output=True).returncode == 0, "the API server")
    controllers = "--controllers=statefulset,serviceaccount", "--leader-elect=false"
    daemons.start(*inside, "kube-controller-manager", config, *controllers, "--secure-port=0")
    output(*words, "create", "namespace", "fleet")
    levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
    output(*words, "label", "namespace", "fleet", *levels)
    return *words, "--namespace=fleet"


def test_each_part_applies_and_its_pod_is_admitted(kubectl, tmp_path):
    parts = shutil.copytree(ROOT / "deploy" / "kubernetes", tmp_path / "parts")
    answer("authority", parts / "server")
    (parts / "device" / "invitation.txt").write_text(answer("invite", parts / "server", "north"))

    def image_of(pod):
        listed = json.loads(output(*kubectl, "get", "pods", "--output=json"))["items"]
        return {p["metadata"]["name"]: p["spec"]["containers"][0]["image"] for p in listed}.get(pod)

    # The last replaces the device's pod, which has never been ready.
    for part, pod, image in (
        ("server", "fedkeel-server-0", "fedkeel-server:"),
        ("device", "fedkeel-device-0", "fedkeel-client:"),
        ("gpu-device", "fedkeel-device-0", "fedkeel-client-cuda:"),
    ):
        output(*kubectl, "apply", "--warnings-as-errors", "--validate=strict", "-k", parts / part)
        wait_until(lambda: (image_of(pod) or "").startswith(image), f"{pod} of {part}")  # noqa: B023
    claims = output(*kubectl, "get", "persistentvolumeclaims", "--output=name")
    assert len(claims.split()) == 2

    plain = subprocess.run([*kubectl, "run", "plain", "--image=x"], capture_output=True, text=True)
    assert "violates PodSecurity" in plain.stderr, "the level must really be enforced"
