"""Where the daemon listens, and the URLs that it gives out."""

import contextlib
import os
import socket
import subprocess

import pytest

import sandboxd
from tests.rig import eventually, need, need_programs
from tests.rig.certificates import issue
from tests.server.serving import refusal

pytestmark = pytest.mark.native


@pytest.fixture
def own_network():
    """A prefix that gives a program a network namespace to itself."""
    need_programs("unshare")
    need(os.geteuid() == 0, "needs root")
    return ["unshare", "--net"]


@pytest.mark.parametrize("address", ["0.0.0.0:7411", "[::]:7411"])
def test_plain_http_beyond_loopback_is_refused(scratch, own_network, address):
    assert "--insecure-http" in refusal(scratch, "--listen", address, prefix=own_network)


@pytest.mark.slow
def test_beyond_loopback_takes_tls_or_the_flag(start, scratch, own_network):
    cert, key, _ = issue(scratch)
    listen = ("--listen", "0.0.0.0:7411")
    assert start(*listen, "--insecure-http", prefix=own_network).url == "http://0.0.0.0:7411"
    secure = start(*listen, "--tls-cert", cert, "--tls-key", key, prefix=own_network)
    assert secure.url == "https://0.0.0.0:7411"


def test_a_unix_socket_is_served_and_then_removed(start, scratch):
    daemon = start("--listen", f"unix:{scratch}/socket")
    with daemon.client().create() as session, sandboxd.Client(session.url, daemon.token) as again:
        assert again.session().info()["id"] == session.id
    assert "something else is listening" in refusal(scratch, "--listen", daemon.url)
    daemon.stop()
    assert not (scratch / "socket").exists()


@pytest.mark.slow
def test_a_file_in_a_sockets_place_is_left_alone(scratch):
    (scratch / "notes").write_text("kept")
    assert "cannot listen on" in refusal(scratch, "--listen", f"unix:{scratch}/notes")
    assert (scratch / "notes").read_text() == "kept"


@pytest.mark.parametrize(
    ("headers", "base"),
    [
        ({"Host": "box.example.com:8080"}, "http://box.example.com:8080"),
        ({"Host": "box.example.com", "X-Forwarded-Proto": "https"}, "https://box.example.com"),
        (
            {"X-Forwarded-Proto": "https, http", "X-Forwarded-Host": "box.example.com, inner"},
            "https://box.example.com",
        ),
        ({"Host": "example.com", "X-Forwarded-Prefix": "/box/"}, "http://example.com/box"),
        (
            {"Forwarded": 'proto=https;host="box.example.com:8443", proto=http'},
            "https://box.example.com:8443",
        ),
    ],
)
def test_a_sessions_url_follows_the_proxys_headers(daemon, session, headers, base):
    answer = daemon.http("GET", f"/sessions/{session.id}", headers=headers)
    assert answer.body["url"] == f"{base}/sessions/{session.id}"


def test_the_public_url_beats_any_header_and_is_an_allowed_origin(start):
    daemon = start("--public-url", "https://example.com/box/")
    made = daemon.http(
        "POST", "/sessions", headers={"X-Forwarded-Host": "x", "Origin": "https://example.com"}
    )
    assert made.body["url"] == f"https://example.com/box/sessions/{made.body['id']}"
    assert daemon.http("GET", "/status", headers={"Origin": "https://example.org"}).status == 403


_NGINX = """
daemon off; pid nginx.pid; error_log stderr; user root; events {{}}
http {{
    access_log off; client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} ssl; ssl_certificate {cert}; ssl_certificate_key {key};
        {location}
    }}
}}
"""


@pytest.mark.slow
def test_the_documented_nginx_block_gives_urls_that_work(daemon, scratch, request):
    need_programs("nginx")
    manual = (request.config.rootpath / "docs/deploy.md").read_text()
    location = manual.split("```nginx")[1].split("```")[0].replace("http://127.0.0.1:7411", daemon.url)
    cert, key, ca = issue(scratch)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (scratch / "nginx.conf").write_text(_NGINX.format(port=port, cert=cert, key=key, location=location))
    with contextlib.ExitStack() as stack:
        command = ["nginx", "-p", scratch, "-e", "stderr", "-c", scratch / "nginx.conf"]
        stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        eventually((scratch / "nginx.pid").exists)
        base = f"https://localhost:{port}/sandbox"
        made = stack.enter_context(
            stack.enter_context(sandboxd.Client(base, daemon.token, ca=str(ca))).create()
        )
        assert made.url == f"{base}/sessions/{made.id}"
        session = stack.enter_context(sandboxd.Client(made.url, daemon.token, ca=str(ca))).session()
        session.write("big", b"x" * 5_000_000)
        with contextlib.closing(session.stream("wc -c < big; sleep 600")) as events:
            assert next(event for event in events if event.data).data == b"5000000\n"
