"""SIGHUP, and the daemon's own files staying out of sandboxes."""

import secrets

import pytest

from sandboxd.errors import ExceedsCeiling, Unauthorized
from tests.rig import eventually
from tests.rig.certificates import issue
from tests.rig.daemon import processes_named, unique_sleep
from tests.server.serving import reload, samples


@pytest.mark.native
def test_a_narrower_ceiling_reaches_live_sessions(start):
    daemon = start()
    session, marker = daemon.client().create(), unique_sleep()
    session.write("notes", "kept")
    session.spawn(["sleep", marker])
    assert reload(daemon) == "reloaded"
    assert processes_named(marker), "a reload that changes nothing ends nothing"

    daemon.profile.write_text('extends = "read_only"\n')
    assert reload(daemon) == "reloaded"
    eventually(lambda: not processes_named(marker))
    assert session.shell("echo more >> notes").exit_code != 0
    with pytest.raises(ExceedsCeiling):
        session.write("notes", "lost")
    assert session.read("notes") == "kept"


@pytest.mark.native
def test_a_profile_that_cannot_be_read_or_enforced_keeps_the_old(start):
    daemon = start(profile='[limits]\nmemory = "300MiB"\n')
    client = daemon.client()
    before = client.status()["ceiling"]
    for text in ("ops = [", "opps = []", '[filesystem]\nread = ["/no/such/folder"]', 'image = "any:1"'):
        daemon.profile.write_text(text)
        assert reload(daemon) == "reloaded all but the profile"
    daemon.profile.unlink()
    assert reload(daemon) == "reloaded all but the profile"
    assert client.status()["ceiling"] == before and client.session().shell("echo hi").stdout == "hi\n"
    assert "did you mean 'ops'" in daemon.log
    assert samples(daemon)["sandboxd_reloads_total", "failed"] == 5


@pytest.mark.native
@pytest.mark.slow
def test_the_config_file_is_read_again_and_a_bad_one_holds_up_nothing_else(start, scratch):
    (config := scratch / "config.toml").write_text('allow = ["a.example.com", "b.example.com"]')
    daemon = start("--config", config)
    client = daemon.client()
    config.write_text('allow = ["a.example.com"]\nmax_sessions = 3')
    assert reload(daemon) == "reloaded"
    assert "a change of max_sessions takes a restart" in daemon.log

    config.write_text("allow = [")
    daemon.profile.write_text('ops = ["read"]')
    assert reload(daemon) == "reloaded all but the options"
    ceiling = client.status()["ceiling"]
    assert (ceiling["network"]["allow"], ceiling["ops"]) == (["a.example.com"], ["read"])


@pytest.mark.native
@pytest.mark.slow
def test_signing_keys_are_read_again(start, scratch):
    (keys := scratch / "keys").write_text(secrets.token_hex(32))
    daemon = start("--key-file", keys)
    child = daemon.client(daemon.http("POST", "/tokens", {}).body["token"])
    keys.write_text("short")
    assert reload(daemon) == "reloaded all but the signing keys"
    assert child.status()
    keys.write_text(secrets.token_hex(32))
    assert reload(daemon) == "reloaded"
    with pytest.raises(Unauthorized):
        child.status()


def test_no_sandbox_reads_the_daemons_files_even_inside_a_grant(start, scratch, flavour):
    _, key, ca = issue(scratch)
    (scratch / "keys").write_text(secrets.token_hex(32))
    (scratch / "token").write_text(token := secrets.token_hex(16))
    (scratch / "open").write_text("open")
    options = {"tls_cert": "tls.crt", "tls_key": key.name, "key_file": "keys", "token_file": "token"}
    (scratch / "config.toml").write_text("".join(f'{name} = "{file}"\n' for name, file in options.items()))
    flavour.own(scratch)
    daemon = start(
        "--config",
        scratch / "config.toml",
        profile=f'[filesystem]\nread = ["{scratch}"]',
        env={"SANDBOXD_TOKEN": None},
    )
    session = daemon.client(token, ca=str(ca)).session()
    assert session.shell(f"cd {scratch}; cat open config.toml {' '.join(options.values())}").stdout == "open"


@pytest.mark.native
@pytest.mark.slow
def test_a_renewed_key_behind_a_link_is_hidden_from_live_sessions(start, scratch):
    def renew(name):
        cert, key, ca = issue(scratch, name)
        cert.write_bytes(cert.read_bytes() + key.read_bytes())
        (scratch / "next").symlink_to(cert)
        (scratch / "next").rename(scratch / "live.pem")
        return str(ca)

    ca = renew("first")
    daemon = start("--tls-cert", scratch / "live.pem", profile=f'[filesystem]\nread = ["{scratch}"]')
    session = daemon.client(ca=ca).session()
    renew("second")
    assert session.shell(f"cat {scratch}/first.crt").stdout == ""
    assert reload(daemon) == "reloaded"
    assert session.shell(f"cat {scratch}/second.crt {scratch}/live.pem").stdout == ""
