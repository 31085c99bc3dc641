"""Replicas and the API server fail, and tokens are revoked."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rig import eventually
from tests.rig.daemon import processes_named, unique_sleep

pytestmark = pytest.mark.slow
READ = {"op": "read", "path": "kept"}


@contextlib.contextmanager
def api_down(fleet):
    fleet.cluster.kill("kube-apiserver")
    try:
        yield
    finally:
        fleet.cluster.start_api()


def mint(replica):
    made = replica.http("POST", "/tokens").body
    return made["id"], made["token"]


def statuses(replicas, token):
    return [replica.http("GET", "/status", token=token).status for replica in replicas]


def leases(fleet, kind):
    found = fleet.cluster.get("leases", f"--selector=sandboxd/kind={kind}")["items"]
    return {value for lease in found for value in lease["metadata"]["annotations"].values()}


def sessions_of_each_kind(fleet, owner, subject):
    token = fleet.new_token("--subject", subject)
    owner.http("PUT", "/sessions/named", token=token)
    paths = [
        "/session",
        "/sessions/named",
        f"/sessions/{owner.http('POST', '/sessions', token=token).body['id']}",
    ]
    for path in paths:
        assert owner.http("POST", path, {"op": "write", "path": "kept", "content": path}, token).status == 200
    return token, paths


def test_a_replica_killed_under_load_answers_503_and_returns_whole(fleet, name):
    owner, *others = fleet
    token, paths = sessions_of_each_kind(fleet, owner, name)
    bystander = "/sessions/" + others[0].http("POST", "/sessions").body["id"]
    seen, stop = {path: Counter() for path in paths}, threading.Event()

    def load(path):
        while not stop.wait(0.005):
            for replica in others:
                answer = replica.http(
                    "POST", path, {"op": "exec", "command": "cat kept; echo >> count"}, token
                )
                assert answer.status != 200 or answer.body["stdout"] == path
                seen[path][answer.status] += 1

    def each_sees_more(status):
        before = {path: seen[path][status] for path in paths}
        eventually(lambda: all(seen[path][status] > before[path] + 10 for path in paths))

    with ThreadPoolExecutor(3) as pool:
        loads = [pool.submit(load, path) for path in paths]
        try:
            each_sees_more(200)
            with owner.down():
                each_sees_more(503)
                again = others[1].http("PUT", "/sessions/named", token=token)
                assert (again.code, again.headers["Retry-After"]) == ("unavailable", "1")
                assert others[1].http("DELETE", "/sessions/default", token=token).status == 503
                assert others[1].http("POST", bystander, {"op": "exec", "command": "true"}).status == 200
                assert others[1].http("GET", "/sessions").status == 503
                rest = others[1].http("GET", "/sessions?partial=true", token=token)
                assert (rest.body, rest.headers["Sandboxd-Missing"]) == ([], owner.name)
                for key in "abcdef":
                    assert others[0].http("POST", "/sessions", headers={"Idempotency-Key": key}).status == 201
            each_sees_more(200)
        finally:
            stop.set()
    for path, done in zip(paths, loads, strict=True):
        done.result()
        assert set(seen[path]) <= {200, 502, 503}
        ran = len(owner.http("POST", path, {"op": "read", "path": "count"}, token).body)
        assert seen[path][200] <= ran <= seen[path][200] + seen[path][502]


def test_a_replica_is_followed_to_a_new_address(fleet, name):
    token, paths = sessions_of_each_kind(fleet, fleet[2], name)
    with fleet[2].down():
        fleet[2].move("127.0.2.3")
    eventually(lambda: [fleet[0].http("POST", path, READ, token).body for path in paths] == paths)


def test_without_the_api_server_sessions_go_on_and_tokens_can_be_revoked(fleet, name):
    token, paths = sessions_of_each_kind(fleet, fleet[0], name)
    token_id, doomed = mint(fleet[0])
    assert {"named", "default"} <= leases(fleet, "name")
    with api_down(fleet):
        for replica in fleet:
            assert [replica.http("POST", path, READ, token).body for path in paths] == paths
        assert fleet[1].http("POST", "/sessions", token=token).status == 201
        assert len(fleet[2].http("GET", "/sessions", token=token).body) == 4
        assert fleet[1].http("PUT", f"/sessions/{name}").code == "unavailable"
        assert fleet[1].http("DELETE", f"/tokens/{token_id}").status == 200
        assert statuses(fleet, doomed) == [401] * 3
    eventually(lambda: fleet[1].http("PUT", f"/sessions/{name}").status == 201)
    eventually(lambda: token_id in leases(fleet, "revocation"))


def test_a_revocation_ends_a_token_its_children_and_its_processes_everywhere(fleet):
    token_id, token = mint(fleet[0])
    child, seconds = fleet[1].http("POST", "/tokens", token=token).body["token"], unique_sleep()
    session = fleet[2].http("POST", "/sessions", token=child).body["id"]
    fleet[0].http("POST", f"/sessions/{session}", {"op": "spawn", "argv": ["sleep", seconds]}, child)
    eventually(lambda: processes_named(seconds))
    assert fleet[1].http("DELETE", f"/tokens/{token_id}").status == 200
    assert statuses(fleet, token) + statuses(fleet, child) == [401] * 6
    eventually(lambda: not processes_named(seconds))
    assert fleet[1].http("DELETE", f"/tokens/{token_id[:-12]}{'0' * 12}").code == "not_found"


def test_the_command_line_revokes_from_any_replica(fleet):
    token = fleet.new_token()
    token_id = fleet[2].http("GET", "/status", token=token).body["tokenId"]
    assert fleet[1].exec("sandboxd", "token", "revoke", "nonsense").returncode != 0
    assert fleet[1].exec("sandboxd", "token", "revoke", token_id).returncode == 0
    eventually(lambda: statuses(fleet, token) == [401] * 3)


def test_a_replica_that_was_down_knows_every_revocation_before_it_serves(fleet):
    # With keys spread over the fleet, some of these are in the ledger of the replica that goes down.
    minted = [fleet[0].http("POST", "/tokens", headers={"Idempotency-Key": key}).body for key in "uvwxyz"]
    own = fleet.new_token()
    own_id, admin = fleet[0].http("GET", "/status", token=own).body["tokenId"], fleet.new_token("--admin")
    with fleet[0].down():
        for token_id in [own_id, *(each["id"] for each in minted)]:
            assert fleet[1].http("DELETE", f"/tokens/{token_id}", token=admin).status == 200
    for token in [own, *(each["token"] for each in minted)]:
        assert statuses(fleet, token) == [401] * 3


def test_lost_leases_are_put_back_from_the_volumes(fleet, name):
    token_id, _ = mint(fleet[1])
    fleet[1].http("DELETE", f"/tokens/{token_id}")
    session = fleet[1].http("PUT", f"/sessions/{name}").body["id"]
    with fleet[1].down():
        fleet.cluster.kubectl("delete", "leases", "--all", "--wait=false")
    assert name in leases(fleet, "name") and token_id in leases(fleet, "revocation")
    assert fleet[2].http("PUT", f"/sessions/{name}").body["id"] == session
