"""A narrower token or call gets a guest of its own, so that the kernel enforces the narrowing."""

import os

import pytest

from sandboxd import errors
from tests.rig import eventually
from tests.rig.daemon import processes_named, unique_sleep

READ_ONLY = {"extends": "read_only"}
SERVER = """import os, socket, time
server = socket.create_server(("127.0.0.1", 0))
print(os.getpid(), server.getsockname()[1], flush=True)
time.sleep(300)"""


def test_a_read_only_token_cannot_write_or_reach_the_wider_guest(daemon, session):
    session.shell("echo shared > f; echo private > ~/p; echo private > $TMPDIR/p")
    wider = session.spawn(["python3", "-c", SERVER])
    pid, port = next(event.data for event in wider.attach() if event.data).decode().split()
    home, tmp = session.shell("echo $HOME $TMPDIR").stdout.split()
    reader = daemon.client(session.token(READ_ONLY)).session()
    assert reader.shell("cat f").stdout == "shared\n"
    for probe in (
        "echo x >> f",
        "chmod 600 f",
        f"cat {home}/p",
        f"cat {tmp}/p",
        f"grep -q HOME /proc/{pid}/environ && [ {pid} != $$ ] && grep -q create_server /proc/{pid}/cmdline",
        f"[ {pid} != $$ ] && kill -0 {pid}",
        f"echo > /dev/tcp/127.0.0.1/{port}",
    ):
        assert reader.shell('eval "$PROBE"', env={"PROBE": probe}).exit_code != 0, probe
        assert session.shell('eval "$PROBE"', env={"PROBE": probe}).exit_code == 0, probe
    assert reader.ps() == []
    for call in (lambda p: next(p.attach()), lambda p: p.signal(), lambda p: p.input("x")):
        with pytest.raises(errors.NotFound):
            call(reader.process(wider.id))
    with pytest.raises(errors.ExceedsCeiling):
        reader.write("f", "x")
    assert wider.wait(0).running


def test_without_delete_file_operations_write_and_commands_do_not(session):
    limited = session.narrow({"ops": ["exec", "read", "write"]})
    limited.write("f", "x")
    assert limited.shell("cat f; rm f").exit_code != 0
    for call in (lambda: limited.rm("f"), lambda: limited.move("f", "g")):
        with pytest.raises(errors.ExceedsCeiling, match="delete"):
            call()
    assert session.read("f") == "x"


@pytest.mark.native
def test_only_more_confinement_takes_another_guest(session):
    session.narrow({"limits": {"timeout": "1m", "output": "1KiB"}}).shell("true")
    session.narrow({"extends": "worktree"}).shell("true")
    assert session.info()["guests"] == 1
    assert session.narrow({"env": {"set": {"A": "b"}}}).shell("echo $A").stdout == "b\n"
    assert session.info()["guests"] == 2


@pytest.mark.native
def test_a_session_has_at_most_eight_guests_and_idle_ones_give_way(start):
    session = start().client(patience=0).create()
    siblings = [session.narrow({"env": {"set": {"N": str(number)}}}) for number in range(12)]
    assert [sibling.shell("echo $N").stdout for sibling in siblings] == [f"{n}\n" for n in range(12)]
    for sibling in siblings[:8]:
        sibling.spawn("sleep 300")
    with pytest.raises(errors.Busy, match="8 busy guests"):
        siblings[8].shell("true")


def test_narrowing_a_live_session_ends_its_processes_and_keeps_its_home(session):
    marker = unique_sleep()
    session.shell(f"echo kept > ~/f; sleep {marker} &")
    eventually(lambda: processes_named(marker))
    session.update(policy={"filesystem": {"workspace": "read"}})
    assert not processes_named(marker)
    assert session.shell("cat ~/f; touch f").stdout == "kept\n" and session.readdir() == []
    with pytest.raises(errors.ExceedsCeiling, match=r"filesystem\.workspace"):
        session.update(policy={"filesystem": {"workspace": "write"}})


def test_grants_bind_commands_and_file_operations_alike(flavour, start, scratch):
    for name in ("data", "out/a", "out/b", "secret"):
        (scratch / name).mkdir(parents=True)
        (scratch / name / "f").write_text(name)
    (scratch / "data" / "link").symlink_to(scratch / "secret")
    flavour.own(scratch)
    profile = f'[filesystem]\nread = ["{scratch}/data"]\nwrite = ["{scratch}/out"]\n'
    client = start(profile=profile).client()
    session = client.session()
    assert session.read(f"{scratch}/data/f") == session.shell(f"cat {scratch}/data/f").stdout == "data"
    session.write(f"{scratch}/out/new", "x")
    assert session.shell(f"echo y >> {scratch}/out/new").exit_code == 0
    with pytest.raises(PermissionError):
        session.write(f"{scratch}/data/f", "x")

    narrower = session.narrow({"filesystem": {"write": [f"{scratch}/out/a"]}})
    assert [
        narrower.shell(f"cat {scratch}/out/{x}/f && touch {scratch}/out/{x}/g").exit_code for x in "ab"
    ] == [0, 1]
    for path in (f"{scratch}/data/link", f"{scratch}/data/../secret", f"{scratch}/data-2"):
        with pytest.raises(errors.ExceedsCeiling):
            client.create(policy={"filesystem": {"read": [path]}})
    assert len(client.sessions()) == 1


@pytest.mark.native
def test_only_the_named_variables_pass(start):
    profile = '[env]\npass = ["CI", "UNSET"]\nset = { NO_COLOR = "1" }\n'
    session = start(profile=profile, env={"CI": "yes", "OTHER": "no"}).client().session()
    show = "echo $CI,$OTHER,$NO_COLOR,${UNSET-unset}"
    assert session.shell(show).stdout == "yes,,1,unset\n"
    assert session.narrow({"env": {"pass": []}}).shell(show).stdout == ",,1,unset\n"
    with pytest.raises(errors.ExceedsCeiling, match=r"env\.pass"):
        session.narrow({"env": {"pass": ["OTHER"]}}).shell(show)


@pytest.mark.backends("linux")
def test_os_hardened_turns_ptrace_off(session):
    trace_me = ["python3", "-c", "import ctypes; print(ctypes.CDLL(None).ptrace(0, 0, 0, 0))"]
    assert session.exec(trace_me).stdout == "0\n"
    assert session.narrow({"extends": "os_hardened"}).exec(trace_me).stdout == "-1\n"


@pytest.mark.backends("linux")
def test_a_path_beneath_a_grant_gets_no_more_than_the_grant(flavour, start, scratch):
    (scratch / "w" / "sub").mkdir(parents=True)
    (scratch / "w" / "kept" / "in").mkdir(parents=True)
    flavour.own(scratch)
    profile = f'[filesystem]\nwrite = ["{scratch}"]\nprotect = ["kept"]\n'
    daemon = start("--workspace", scratch / "w", "--state-dir", scratch / "state", profile=profile)
    session = daemon.client().session()
    with pytest.raises(errors.ExceedsCeiling, match="hidden"):
        session.narrow({"filesystem": {"write": [], "read": [f"{scratch}/state/keys"]}}).shell("true")
    reader = session.narrow({"filesystem": {"workspace": "read"}})
    for handle, folder in ((reader, "w"), (reader, "w/sub"), (session, "w/kept/in")):
        handle.narrow({"filesystem": {"write": [f"{scratch}/{folder}"]}}).shell(f"touch {scratch}/{folder}/f")
    assert not list(scratch.glob("w/**/f"))


@pytest.mark.backends("linux-root", "landlock-root")
def test_naming_a_closed_or_foreign_part_of_a_grant_does_not_open_it(start, scratch):
    for name, mode in (("closed", 0o700), ("foreign", 0o755), ("open", 0o755)):
        (scratch / name).mkdir(mode)
    os.chown(scratch / "foreign", 4321, 4321)
    client = start(profile=f'[filesystem]\nread = ["{scratch}"]\n').client()
    client.create(policy={"filesystem": {"read": [f"{scratch}/open"]}})
    for name in ("closed", "foreign"):
        with pytest.raises(errors.ExceedsCeiling, match="must name it itself"):
            client.create(policy={"filesystem": {"read": [f"{scratch}/{name}"]}})


@pytest.mark.native
def test_a_single_file_can_be_granted_and_a_narrowing_that_cannot_start_is_refused(start, scratch):
    (scratch / "d").mkdir()
    (scratch / "one").write_text("a longer text")
    session = start(profile=f'[filesystem]\nwrite = ["{scratch}/one", "{scratch}/d"]\n').client().session()
    session.write(f"{scratch}/one", "short")
    for wish in ({"hide": ["a" * 300]}, {"write": [f"{scratch}/d/missing"]}):
        with pytest.raises(errors.BadRequest):
            session.update(policy={"filesystem": wish})
    assert session.read(f"{scratch}/one") == (scratch / "one").read_text() == "short"
