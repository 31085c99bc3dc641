"""Real tools through the proxy, to servers that the test starts on loopback."""

import contextlib
import io
import json
import subprocess
import tarfile
import threading
import zipfile

import pytest

import sandboxd
from sandboxd import errors
from tests.rig import need_programs
from tests.rig.web import Handler, serving


def test_an_allowed_host_is_reached_and_another_is_denied_by_name(start, server, site):
    session = start("--allow", server.host).client().session()
    for tunnel in ("", "--proxytunnel"):
        assert session.shell(f"curl -sS {tunnel} http://{server.host}/page").stdout == "hello"
        upload = f"head -c 5M /dev/zero | curl -sS {tunnel} -H Expect: --data-binary @- http://{server.host}/"
        assert session.shell(upload).stdout == f"{5 << 20} bytes"
    with serving(site) as other:
        result = session.shell(f"curl -sf http://{other.host}/page; curl -sfp http://{other.host}/page")
        assert session.shell(f"curl -s --noproxy '*' http://{server.host}/page").stdout == ""
    assert other.seen == [] and result.stdout == ""
    assert [(denial["host"], denial["port"]) for denial in result.denials] == [other.server_address]
    assert result.stderr.count("\n") == 1 and f"--allow {other.host}" in result.stderr


def test_an_empty_list_reports_its_refusals_too(session, server):
    result = session.shell(f"curl -sf http://{server.host}/page")
    assert len(result.denials) == 1 and server.seen == []
    assert session.shell("true").denials == []


@pytest.mark.native
def test_a_name_that_leads_to_the_daemon_is_refused(start):
    port = start().url.rpartition(":")[2]
    session = start("--allow", f"localhost:{port}").client().session()
    result = session.shell(f"curl -s --noproxy '' http://localhost:{port}/healthz")
    assert "not public" in result.stdout and len(result.denials) == 1


def test_narrowing_the_hosts_cuts_open_connections_and_spares_processes(start, server, site):
    with serving(site) as kept:
        session = start("--allow", server.host, "--allow", kept.host).client().session()
        cut, spared = (session.spawn(f"curl -sN http://{each.host}/endless") for each in (server, kept))
        for process in (cut, spared):
            next(event for event in process.attach() if event.data)
        session.update(policy={"network": {"allow": [kept.host]}})
        assert not cut.wait(30).running and spared.wait(0).running
        assert len(session.shell(f"curl -s http://{server.host}/page").denials) == 1
        spared.signal()


@pytest.mark.native
def test_nothing_after_the_first_request_is_forwarded(start, server):
    session = start("--allow", server.host).client().session()
    request = f"GET http://{server.host}/page HTTP/1.1\r\nHost: spoofed.example.com\r\n\r\n"
    talk = "exec 3<>/dev/tcp/127.0.0.1/${HTTP_PROXY##*:}; cat >&3; cat <&3"
    assert session.shell(talk, stdin=request * 2).stdout.count("hello") == 1
    assert [headers["Host"] for _, headers in server.seen] == [server.host]
    assert " 400 " in session.shell(talk, stdin="not http\r\n\r\n").stdout


@pytest.mark.native
def test_a_client_that_keeps_its_connection_is_told_to_make_another(start, site):
    class Persistent(Handler):
        protocol_version = "HTTP/1.1"

    with serving(site, Persistent) as server:
        session = start("--allow", server.host).client().session()
        code = f"""import http.client, os
connection = http.client.HTTPConnection(os.environ["http_proxy"].rpartition("/")[2])
for _ in range(3):
    connection.request("GET", "http://{server.host}/page")
    print(connection.getresponse().read().decode())"""
        result = session.exec(["python3", "-c", code])
    assert result.stdout == "hello\n" * 3, result.stderr


def test_a_download_stops_when_its_reader_has_left(start, site):
    dropped = threading.Event()

    class Ticking(Handler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            with contextlib.suppress(OSError):
                while not dropped.wait(0.01):
                    self.wfile.write(b"tick\n")
            dropped.set()

    with serving(site, Ticking) as server:
        session = start("--allow", server.host).client().session()
        assert session.shell(f"curl -sN http://{server.host}/ | head -1").stdout == "tick\n"
        assert dropped.wait(30)


@pytest.mark.native
def test_java_and_nodes_fetch_go_through_it(start, server):
    need_programs("java", "node")
    session, url = start("--allow", server.host).client().session(), f"http://{server.host}/page"
    body = f'System.out.write(new java.net.URL("{url}").openStream().readAllBytes()); System.out.flush();'
    session.write(
        "Get.java", f"class Get {{ public static void main(String[] a) throws Exception {{ {body} }} }}"
    )
    # By default Java keeps all of 127.* from a proxy, and the test's server is there.
    assert session.shell("java -Dhttp.nonProxyHosts= Get.java").stdout == "hello"
    if "--use-env-proxy" in session.shell("node --help").stdout:
        assert (
            session.exec(["node", "-e", f"fetch('{url}').then(r => r.text()).then(console.log)"]).stdout
            == "hello\n"
        )


def publish_packages(site, host):
    with zipfile.ZipFile(site / "greet-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greet.py", "print('from pip')")
        wheel.writestr("greet-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n")
        wheel.writestr(
            "greet-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("greet-1.0.dist-info/RECORD", "")
    manifest = {"name": "greet", "version": "1.0.0"}
    with tarfile.open(site / "greet.tgz", "w:gz") as archive:
        for name, text in {
            "package.json": json.dumps(manifest),
            "index.js": "console.log('from npm')",
        }.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    versions = {"1.0.0": manifest | {"dist": {"tarball": f"http://{host}/greet.tgz"}}}
    (site / "greet").write_text(
        json.dumps({"name": "greet", "dist-tags": {"latest": "1.0.0"}, "versions": versions})
    )


@pytest.mark.slow
def test_what_pip_and_npm_install_is_there_on_the_next_run_with_no_network(server, site, scratch):
    need_programs("npm")
    publish_packages(site, server.host)
    (workspace := scratch / "w").mkdir()
    install = f"""python3 -m venv ~/venv
        ~/venv/bin/pip install --disable-pip-version-check --no-index -f http://{server.host}/ greet
        npm install --no-audit --no-fund --no-update-notifier --registry http://{server.host}/ greet"""
    with sandboxd.local(workspace, allow=[server.host]) as session:
        result = session.exec(["bash", "-ec", install])
        assert (result.exit_code, result.denials) == (0, []), result
    use = "~/venv/bin/python -c 'import greet'; node -e 'require(\"greet\")'"
    with sandboxd.local(workspace) as session:
        assert session.shell(use).stdout == "from pip\nfrom npm\n"
    with sandboxd.local(workspace, fresh=True) as session:
        assert session.shell(use).stdout == "from npm\n"


@pytest.mark.backends("linux")
def test_a_stock_client_clones_tests_and_reports(start, server, site):
    need_programs("git")
    test = "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(6 * 7, 42)\n"
    (site / "test_it.py").write_text(test)
    publish = """git init -q -b main; git commit -q --allow-empty -m first; git checkout -qb fix
        git add test_it.py; git commit -qm test; git checkout -q main; git update-server-info"""
    as_someone = 'git() { command git -c user.name=t -c user.email=t@example.com "$@"; }; '
    subprocess.run(["bash", "-ec", as_someone + publish], cwd=site, check=True)
    daemon = start("--allow", server.host)

    def send(**body):
        answer = daemon.http("POST", "/session", body | {"provider": "example"})
        assert answer.status == 200, answer
        return answer.body

    for command, cwd in [
        (f"git clone -q http://{server.host}/.git /workspace/repo", "/workspace"),
        ("git checkout -q fix", "/workspace/repo"),
        ("python3 -m unittest 2> /workspace/log", "repo"),
    ]:
        assert send(op="exec", command=command, cwd=cwd, env={}, timeoutMs=None)["exitCode"] == 0
    send(op="write", path="/workspace/out/report.md", content=send(op="read", path="log"))
    assert "Ran 1 test" in send(op="read", path="out/report.md")


def test_allow_narrows_and_never_widens_a_daemon(session, server):
    with pytest.raises(errors.ExceedsCeiling, match=r"network\.allow"):
        session.narrow({"network": {"allow": [server.host]}}).shell("true")
