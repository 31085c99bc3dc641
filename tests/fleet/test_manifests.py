"""The shipped manifests, as a real API server judges them, and what a sandbox can read of its pod."""

import json

import pytest

from tests.conftest import open_folder
from tests.rig.kubernetes import ACCOUNT, MANIFESTS, running_fleet

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["base", "linux"])
def deployed(request):
    with running_fleet(open_folder, request.param) as fleet:
        yield request.param, fleet


def test_each_runs_its_backend_and_only_the_base_is_restricted(deployed):
    overlay, fleet = deployed
    level = fleet.cluster.get("namespace", "sandboxd")["metadata"]["labels"][
        "pod-security.kubernetes.io/enforce"
    ]
    backend = fleet[0].http("GET", "/status").body["backend"]
    assert (level, backend) == (("restricted", "landlock") if overlay == "base" else ("privileged", "linux"))
    if overlay == "base":
        spec = fleet.cluster.get("pod", "sandboxd-0")["spec"]
        spec["securityContext"] = {"runAsUser": 0}
        pod = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "root"}, "spec": spec})
        assert "violates PodSecurity" in fleet.cluster.kubectl("create", "-f-", input=pod, check=False).stderr


def test_the_service_account_may_do_no_more_than_it_needs(deployed):
    def may(*what):
        asked = ["auth", "can-i", *what, "--as=system:serviceaccount:sandboxd:sandboxd"]
        return deployed[1].cluster.kubectl(*asked, check=False).stdout.strip()

    assert may("create", "leases") == "yes"
    for what in ("get secrets", "create pods", "patch statefulsets", "update configmaps", "list leases -A"):
        assert may(*what.split()) == "no"


def test_no_sandbox_reads_the_service_accounts_token_or_the_keys(deployed):
    replica = deployed[1][0]
    secrets = {
        f"{ACCOUNT}/token": replica.account_token,
        "/run/secrets/sandboxd/keys": deployed[1].key,
        "/run/secrets/sandboxd/token": replica.token,
    }
    session = replica.client().create()
    for path, secret in secrets.items():
        assert replica.exec("cat", path).stdout == secret
        result = session.shell(f"cat {path} /proc/{replica.process.pid}/root{path}; env")
        assert secret not in result.stdout and "KUBERNETES" not in result.stdout
        with pytest.raises(PermissionError):
            session.read(path)


def test_a_grant_of_the_folder_around_the_secrets_does_not_open_them(deployed):
    replica = deployed[1][1]
    (replica.folder / "run/secrets/open").write_text("open")
    with replica.down():
        replica.profile.write_text('extends = "worktree"\n[filesystem]\nread = ["/run/secrets"]\n')
    found = (
        replica.client()
        .create()
        .shell(
            f"cat /run/secrets/open {ACCOUNT}/token /run/secrets/sandboxd/..*/*; cat /run/secrets/*/*/..1/*"
        )
    )
    assert found.stdout == "open"


def test_the_profile_is_one_that_the_daemon_takes(deployed):
    assert deployed[1][0].exec("sandboxd", "profile", "show", MANIFESTS / "base/profile.toml").returncode == 0
