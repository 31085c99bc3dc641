"""Options: their sources, their errors, and their table in the manual."""

import re

import pytest

from sandboxd.cli.sandboxd import PROGRAM
from sandboxd.cli.serve import config_of
from sandboxd.errors import BadRequest
from sandboxd.server.config import Config
from tests.server.serving import refusal


def load(*flags):
    return config_of(PROGRAM.parser(["serve"]).parse_args(["serve", *map(str, flags)]))


@pytest.fixture
def file(scratch):
    return scratch / "config.toml"


def test_a_flag_beats_a_variable_which_beats_the_file(file, monkeypatch):
    file.write_text("max_sessions = 1\nmax-commands = 1\nmax_sessions_per_subject = 1\ninsecure_http = true")
    monkeypatch.setenv("SANDBOXD_MAX_SESSIONS", "2")
    monkeypatch.setenv("SANDBOXD_MAX_COMMANDS", "2")
    config = load("--config", file, "--max-sessions", 3)
    assert (config.max_sessions, config.max_commands, config.max_sessions_per_subject) == (3, 2, 1)
    assert config.insecure_http and not load("--config", file, "--no-insecure-http").insecure_http
    monkeypatch.setenv("SANDBOXD_INSECURE_HTTP", "0")
    assert not load("--config", file).insecure_http


def test_paths_in_the_file_are_relative_to_it(file, scratch):
    file.write_text('state_dir = "state"\nprofile = "profiles/mine"\ntls_cert = "/etc/a.pem"')
    config = load("--config", file)
    assert (config.state_dir, config.profile) == (f"{scratch}/state", f"{scratch}/profiles/mine")
    assert set(config.secret_files()) >= {str(file), "/etc/a.pem"}


def test_a_file_saved_on_windows_reads_the_same(file):
    text = 'listen = ["127.0.0.1:1", "unix:/run/a.sock"]\ndrain = "5s"\n'
    file.write_text(text)
    clean = load("--config", file)
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load("--config", file) == clean and clean.drain == 5000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"max_session = 3", "did you mean 'max_sessions'"),
        (b"max_sessions = 0", "max_sessions: "),
        (b"max_sessions = true", "max_sessions: "),
        (b"drain = 30", "drain: "),
        (b"listen = []", "listen: "),
        (b"listen = [", "config.toml: "),
        (b'public_url = "example.com"', "public_url: write it like"),
        (b'tls_key = "a.key"', "needs --tls-cert"),
        (b"max_sessions = 1\nmax-sessions = 2", "twice"),
        (b'config = "other.toml"', "cannot name another"),
        (b"allow = " + b"[" * 5000, "nested"),
        ('drain = "5s"'.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(file, content, message):
    file.write_bytes(content)
    with pytest.raises(BadRequest, match=message):
        load("--config", file)


def test_a_weak_token_file_is_refused_without_being_shown(scratch):
    (scratch / "token").write_text("hunter2")
    said = refusal(scratch, "--token-file", scratch / "token")
    assert "16 characters" in said and "hunter2" not in said


def test_the_manual_lists_every_option_with_its_default(request):
    table = (
        (request.config.rootpath / "docs/deploy.md").read_text().split("\n## Options")[1].split("\n## ")[0]
    )
    listed = dict(re.findall(r"^\| `(\w+)` \|([^|]*)\|", table, re.MULTILINE))
    assert listed.keys() == Config.model_fields.keys()
    for name, field in Config.model_fields.items():
        default = " ".join(field.default) if Config.is_list(name) else field.default
        if isinstance(default, str | int) and default != "":
            assert (
                listed[name].strip() == f"`{str(default).lower() if isinstance(default, bool) else default}`"
            )
