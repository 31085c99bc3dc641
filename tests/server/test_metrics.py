"""/metrics."""

import pytest

from tests.server.serving import samples

pytestmark = pytest.mark.native


def test_metrics_need_a_token(daemon):
    assert daemon.http("GET", "/metrics", token="").status == 401


def test_a_token_that_can_do_no_operation_can_scrape(daemon):
    (daemon.folder / "nothing.toml").write_text("ops = []\n")
    token = daemon.new_token("--subject", "prometheus", "--profile", "nothing.toml", "--ttl", "365d")
    assert b"sandboxd_sessions" in daemon.http("GET", "/metrics", token=token).body
    assert daemon.http("POST", "/session", {"op": "exec", "command": "true"}, token).status == 403


def test_acts_are_counted_and_timed(start):
    daemon = start()
    daemon.http("POST", "/session", {"op": "exec", "command": "exit 3"})
    daemon.http("POST", "/session", {"op": "exec", "command": "sleep 600", "timeoutMs": 30})
    daemon.http("POST", "/session", {"op": "read", "path": "missing"})
    found = samples(daemon)
    assert found["sandboxd_acts_total", "exec", "ok"] == 2
    assert found["sandboxd_acts_total", "read", "not_found"] == 1
    assert found["sandboxd_limits_hit_total", "timeout"] == 1
    assert found["sandboxd_http_responses_total", "404"] == 1
    assert (
        found["sandboxd_act_seconds_count", "exec"]
        == found["sandboxd_act_seconds_bucket", "exec", "+Inf"]
        == 2
    )
    assert found["sandboxd_act_seconds_bucket", "exec", "0.025"] <= 1
    assert (found["sandboxd_sessions",], found["sandboxd_guests",], found["sandboxd_commands",]) == (1, 1, 0)


def test_no_label_comes_from_a_caller(daemon):
    def use(word):
        daemon.http("PUT", f"/sessions/{word}", {"labels": {word: word}})
        daemon.http("POST", f"/sessions/{word}", {"op": word})
        daemon.http("POST", f"/sessions/{word}", {"op": "read", "path": word})
        daemon.http("GET", f"/{word}")
        daemon.http("DELETE", f"/sessions/{word}")
        return samples(daemon).keys()

    first = use("made-up-1")
    assert use("made-up-2") == first and "made-up" not in str(first)


def test_each_metric_is_in_the_manual(daemon, session, request):
    manual = (request.config.rootpath / "docs/deploy.md").read_text()
    lines = daemon.http("GET", "/metrics").body.decode().splitlines()
    names = [line.split()[2] for line in lines if line.startswith("# TYPE sandboxd_")]
    assert names and [name for name in names if f"`{name}`" not in manual] == []
