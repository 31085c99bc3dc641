"""What the `landlock` backend must do by hand that namespaces give the others.

Each probe also runs unconfined. Every target is a file, a socket or a process that the test made.
"""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import textwrap
from pathlib import Path

import pytest

from sandboxd import errors
from tests.rig import eventually, need, need_programs
from tests.rig.backend_landlock import GAPS
from tests.rig.daemon import processes_named, run, unique_sleep

pytestmark = pytest.mark.backends("landlock")
DOCS = Path(__file__).parents[2] / "docs" / "landlock.md"


def python(code):
    imports = "import ctypes, fcntl, os, signal, socket, struct, subprocess, sys, threading\n"
    return f"python3 -c {shlex.quote(imports + textwrap.dedent(code))}"


@pytest.fixture
def unconfined(flavour, scratch):
    flavour.own(scratch)
    return lambda command: run(flavour.command("bash", "-c", command), env=flavour.env(scratch), cwd=scratch)


@pytest.fixture
def same_user(flavour, scratch, start):
    """A session whose uid is the daemon's, so that no file mode or owner helps to confine it."""
    (scratch / "w").mkdir()
    (scratch / "readable").mkdir()
    flavour.own(scratch)
    profile = f'[filesystem]\nread = ["{scratch}/readable"]\n'
    return start("--workspace", scratch / "w", profile=profile).client().session()


def has_arrived(server):
    server.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        server.accept()[0].close() if server.type == socket.SOCK_STREAM else server.recv(9)
        return True
    return False


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def test_the_docs_list_the_same_gaps():
    section = DOCS.read_text().partition("## Cases that fail")[2].partition("\n## ")[0]
    assert dict(re.findall(r"^\| `(\w+)` \| (.+) \|$", section, re.MULTILINE)) == GAPS


def test_the_abi_is_capped(flavour, session):
    enforced = session.info()["enforced"]
    assert 2 <= enforced["landlock"] <= (flavour.landlock_abi or 99) and not enforced["namespaces"]


WORKS = {
    "modes and times": """
        os.mkdir("d"); open("d/f", "w").write("abc"); os.symlink("f", "d/l"); folder = os.open("d", 0)
        os.chmod("l", 0o751, dir_fd=folder); os.truncate("d/f", 1); os.utime("d/f", ns=(1, 2))
        os.chmod("d/f", 0o750, follow_symlinks=False); os.utime("d/l", (3, 4), follow_symlinks=False)
        os.chown("d/f", os.getuid(), -1); os.setxattr("d/f", "user.a", b"b"); os.utime(folder, (5, 6))
        s = os.stat("d/f")
        assert (s.st_mode & 0o777, s.st_size, s.st_mtime_ns) == (0o750, 1, 2)
        assert os.getxattr("d/f", "user.a") == b"b"
        assert (os.lstat("d/l").st_mtime, os.stat("d").st_mtime) == (4, 6)
    """,
    "a server on every address": """
        dual = socket.has_dualstack_ipv6()
        server = socket.create_server(("", 0), family=socket.AF_INET6 if dual else 2, dualstack_ipv6=dual)
        for host in ["127.0.0.1", "0.0.0.0", *["::1"] * dual]:
            client = socket.create_connection((host, server.getsockname()[1]), 5)
            client.send(b"x"); assert server.accept()[0].recv(1) == b"x"
    """,
    "one port for each family": """
        import asyncio
        with socket.create_server(("", 0)) as probe: port = probe.getsockname()[1]
        async def main():
            await asyncio.start_server(lambda _, out: out.write(b"x"), None, port)
            reader, writer = await asyncio.open_connection("localhost", port)
            assert await reader.read(1) == b"x"
        asyncio.run(main())
    """,
    "unix sockets": """
        for name in ("relative", f"\\0{os.getpid()}", ""):
            server = socket.socket(socket.AF_UNIX); server.bind(name); server.listen()
            client = socket.socket(socket.AF_UNIX); client.connect(name or server.getsockname())
            client.send(b"x"); assert server.accept()[0].recv(1) == b"x"
        a, b = socket.socketpair(type=socket.SOCK_DGRAM); a.send(b"1"); a.send(b"2"); assert b.recv(9) == b"1"
        assert socket.if_nametoindex("lo") == 1
    """,
    "pools, managers and shared memory": """
        import multiprocessing as m, multiprocessing.shared_memory as shared
        with m.Pool(2) as pool, m.Manager() as manager: assert manager.list(pool.map(abs, [-1]))[0] == 1
        one = shared.SharedMemory(create=True, size=9); one.buf[0] = 7
        two = shared.SharedMemory(one.name); assert two.buf[0] == 7; one.unlink()
    """,
    "a terminal by its name": """
        master, slave = os.openpty(); os.write(os.open(os.ttyname(slave), os.O_RDWR | os.O_NOCTTY), b"x")
        assert os.read(master, 1) == b"x"
    """,
    "tuning and stopping children": """
        import resource
        a, b = (subprocess.Popen(["sleep", "300"], start_new_session=True) for _ in "ab")
        old = resource.prlimit(a.pid, resource.RLIMIT_NOFILE, (99, 99))
        assert (old, resource.prlimit(a.pid, 7)) == (resource.getrlimit(7), (99, 99))
        os.setpriority(os.PRIO_PROCESS, a.pid, 19); assert os.getpriority(os.PRIO_PROCESS, a.pid) == 19
        cpu = {min(os.sched_getaffinity(0))}; os.sched_setaffinity(a.pid, cpu)
        assert os.sched_getaffinity(a.pid) == cpu
        os.killpg(a.pid, 15); signal.pidfd_send_signal(os.pidfd_open(b.pid), 9)
        assert (a.wait(), b.wait()) == (-15, -9)
    """,
    "many callers under restarting signals": """
        signal.signal(signal.SIGALRM, lambda *_: None); signal.siginterrupt(signal.SIGALRM, False)
        children = []
        while len(children) < 3 and (pid := os.fork()): children.append(pid)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001); name = str(os.getpid()); open(name, "w")
        for mode in [0o600, 0o640] * 100: os.chmod(name, mode); assert os.stat(name).st_mode & 0o777 == mode
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert not pid or not any(os.waitpid(child, 0)[1] for child in children)
    """,
    "a program that hides its memory": """
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); open("f", "w"); os.chmod("f", 0o600)
    """,
}


@pytest.mark.parametrize("name", WORKS)
def test_supervised_calls_work(session, name):
    result = session.shell(python(WORKS[name]), timeout=60)
    assert result.exit_code == 0, result.stderr


def test_hot_calls_never_wake_the_supervisor(session):
    session.shell("true")
    supervisor = parent_of(int(session.shell("echo $PPID").stdout))

    def facts(name):
        statuses = "".join(path.read_text() for path in Path(f"/proc/{supervisor}/task").glob("*/status"))
        return re.findall(rf"^{name}:\s*(\w+)", statuses, re.MULTILINE)

    def wakings():
        return sum(map(int, facts("voluntary_ctxt_switches")))

    eventually(lambda: set(facts("State")) == {"S"})  # on a busy machine, it may not be done starting
    before = wakings()
    session.shell("mkdir d; echo x > d/f; cat d/f | wc; find /usr/bin -size +1 >/dev/null; mv d e; rm -r e")
    session.write("g", "x")
    session.read("g")
    assert wakings() == before
    session.shell("chmod +x g")
    eventually(lambda: wakings() > before)


def test_the_guest_outlives_a_careless_kill(session):
    guest = session.shell("echo $PPID").stdout
    assert session.shell("kill -9 $PPID").exit_code == 1
    assert session.shell("echo $PPID").stdout == guest


def test_a_killed_supervisor_leaves_nothing(session):
    marker = unique_sleep()
    guest, tmp = session.shell(
        f"setsid env -i sleep {marker} >/dev/null 2>&1 & echo $PPID $TMPDIR"
    ).stdout.split()
    eventually(lambda: processes_named(marker))
    assert session.shell(f"kill -CONT {parent_of(int(guest))}").exit_code == 1
    os.kill(parent_of(int(guest)), signal.SIGKILL)
    eventually(lambda: not processes_named(marker) and not os.path.islink(tmp))
    assert session.shell("echo again").stdout == "again\n"


def test_a_command_cannot_answer_its_own_calls(session, unconfined):
    probe = python("""
        import pyseccomp
        rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
        rules.add_rule(pyseccomp.NOTIFY, "sync"); rules.load()
    """)
    assert session.shell(probe).exit_code == 1
    assert unconfined(probe).returncode == 0


def test_swapping_a_link_or_a_descriptor_changes_no_mode_outside(same_user, flavour, scratch, unconfined):
    target = scratch / "readable" / "file"
    target.touch(0o644)
    flavour.own(scratch)
    race = python(f"""
        open("own", "w"); fds = [os.open(name, 0) for name in ("own", "{target}")]; os.dup2(fds[0], 99)
        def swap():
            while True:
                for name, fd in zip(("own", "{target}"), fds):
                    os.symlink(name, f"n{{os.getpid()}}"); os.rename(f"n{{os.getpid()}}", "link")
                    os.dup2(fd, 99)
        threading.Thread(target=swap, daemon=True).start()
        for what in ["link", 99] * 1500:
            try: os.chmod(what, 0o600)
            except OSError: pass
    """)
    assert same_user.shell(race).exit_code == 0
    assert (target.stat().st_mode & 0o777, (scratch / "w/own").stat().st_mode & 0o777) == (0o644, 0o600)
    eventually(lambda: unconfined(race) and target.stat().st_mode & 0o777 == 0o600)


def test_a_descriptor_for_reading_sets_no_inode_flag(same_user, flavour, scratch, unconfined):
    need_programs("chattr", "lsattr")
    target = scratch / "readable" / "file"
    target.touch()
    flavour.own(scratch)
    before = same_user.shell(f"lsattr {target}").stdout
    need(before, "needs a file system with inode flags")
    same_user.shell(f"chattr +d {target}")
    assert unconfined(f"lsattr {target}").stdout == before
    assert unconfined(f"chattr +d {target}; lsattr {target}").stdout != before


def test_the_hosts_shared_objects_and_terminals_are_closed(same_user, flavour, scratch, unconfined):
    name = f"sbx-{os.urandom(6).hex()}"
    make = python(f"""
        libc = ctypes.CDLL(None); master, slave = os.openpty(); open("/dev/shm/{name}", "w")
        segment = libc.shmget(0, 9, 0o600); libc.mq_open(b"/{name}", os.O_CREAT, 0o600, None)
        print(segment, os.ttyname(slave), flush=True); sys.stdin.read()
        libc.shmctl(segment, 0, None); libc.mq_unlink(b"/{name}"); libc.unlink(b"/dev/shm/{name}")
    """)
    command, pipe = flavour.command("sh", "-c", make), subprocess.PIPE
    with subprocess.Popen(command, env=flavour.env(scratch), cwd="/", stdin=pipe, stdout=pipe) as owner:
        segment, terminal = owner.stdout.readline().decode().split()
        for probe in (
            python(f"exit(ctypes.CDLL(None).shmat({segment}, None, 0) == -1)"),
            python(f"exit(ctypes.CDLL(None).mq_open(b'/{name}', 0) == -1)"),
            python(f"os.open('{terminal}', os.O_RDWR | os.O_NOCTTY)"),
            python(f"os.open('{terminal}', 3 | os.O_NOCTTY)"),
            python(f"os.open('/dev/shm/{name}', os.O_RDWR | os.O_NOFOLLOW)"),
            f"cat /dev/shm/{name}",
            python(f"os.unlink('/dev/shm/{name}')"),
        ):
            assert same_user.shell(probe).exit_code == 1, probe
            assert unconfined(probe).returncode == 0, probe


def test_sigio_and_group_signals_reach_no_host_process(same_user, flavour, scratch, unconfined):
    wait = (
        "signal.pthread_sigmask(0, [10]); print(flush=True); sys.stdin.read(); exit(len(signal.sigpending()))"
    )
    ring = "fcntl.fcntl(a, 10, 10); fcntl.fcntl(a, fcntl.F_SETFL, os.O_ASYNC); b.send(b'x')"  # F_SETSIG
    probes = [
        "os.killpg(PID, 10)",
        "signal.pidfd_send_signal(os.pidfd_open(PID), 10)",
        "ctypes.CDLL(None).sigqueue(PID, 10, 0)",
        "ctypes.CDLL(None).tgkill(PID, PID, 10)",
        f"a, b = socket.socketpair(); fcntl.fcntl(a, fcntl.F_SETOWN, PID); {ring}",
        f"a, b = socket.socketpair(); fcntl.fcntl(a, 15, struct.pack('ii', 1, PID)); {ring}",
        f"a, b = socket.socketpair(); fcntl.ioctl(a, 0x8901, struct.pack('i', PID)); {ring}",
    ]

    def is_reached(shell, chosen):
        command, pipe = flavour.command("sh", "-c", f"exec {python(wait)}"), subprocess.PIPE
        options = {"env": flavour.env(scratch), "cwd": "/", "start_new_session": True}
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, **options) as target:
            target.stdout.readline()
            shell("; ".join(python(probe.replace("PID", str(target.pid))) for probe in chosen))
        return bool(target.returncode)

    assert not is_reached(same_user.shell, probes)
    assert all(is_reached(unconfined, [probe]) for probe in probes)


def test_no_side_door_leads_to_a_host_port(session, unconfined):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True, backlog=4096) as server:
        to = server.getsockname()
        swap_the_port = f"""
            own = socket.create_server(("127.0.0.1", 0), backlog=999)
            address = ctypes.create_string_buffer(16)
            def swap():
                while True:
                    for port in (own.getsockname()[1], {to[1]}):
                        address.raw = struct.pack("H", 2) + struct.pack("!H4B", port, 127, 0, 0, 1)
                        os.sched_yield()
            threading.Thread(target=swap, daemon=True).start()
            for _ in range(300):
                with socket.socket() as client: ctypes.CDLL(None).connect(client.fileno(), address, 16)
        """
        for probe in (
            f"socket.socket().sendto(b'x', socket.MSG_FASTOPEN, {to})",
            f"socket.socket(socket.AF_INET6).connect(('::ffff:127.0.0.1', {to[1]}))",
            f"socket.socket().connect(('0.0.0.0', {to[1]}))",
            swap_the_port,
        ):
            session.shell(python(probe))
            assert not has_arrived(server), probe
            eventually(lambda probe=probe: unconfined(python(probe)) and has_arrived(server))
            while has_arrived(server):
                pass
        assert session.shell(python("socket.socket(2, 1, 262)")).exit_code == 1  # MPTCP


def test_a_port_that_passes_to_the_host_is_closed_again(session):
    port = int(session.shell(python("print(socket.create_server(('127.0.0.1', 0)).getsockname()[1])")).stdout)
    with socket.create_server(("127.0.0.1", port)) as server:
        assert session.shell(python(f"socket.create_connection({server.getsockname()})")).exit_code == 1
        assert not has_arrived(server)


def test_a_host_servers_port_cannot_be_shared(same_user, flavour, scratch, unconfined):
    serve = (
        "s = socket.create_server(('127.0.0.1', {}), reuse_port=True); print(s.getsockname()[1], flush=True)"
    )
    command, pipe = (
        flavour.command("sh", "-c", python(serve.format(0) + "; sys.stdin.read()")),
        subprocess.PIPE,
    )
    with subprocess.Popen(command, env=flavour.env(scratch), cwd="/", stdin=pipe, stdout=pipe) as owner:
        probe = python(serve.format(int(owner.stdout.readline())))
        assert "in use" in same_user.shell(probe).stderr
        assert unconfined(probe).returncode == 0


@pytest.mark.parametrize("bind", ["s.bind(('', 0))", "pass"], ids=["every address", "unbound"])
def test_a_server_hears_only_loopback(session, unconfined, bind):
    probe = python(
        f"s = socket.socket(); {bind}; s.listen(); print(s.getsockopt(1, socket.SO_BINDTODEVICE, 16))"
    )
    assert session.shell(probe).stdout == "b'lo\\x00'\n"
    assert unconfined(probe).stdout == "b''\n"


def test_no_datagram_or_link_leads_to_a_host_socket(same_user, scratch, unconfined):
    path = str(scratch / "w" / "s")
    for kind, probe in (
        (socket.SOCK_DGRAM, f"socket.socketpair(type=2)[0].sendmsg([b'x'], [], 0, {path!r})"),
        (socket.SOCK_DGRAM, f"socket.socketpair(type=socket.SOCK_RAW)[0].sendto(b'x', {path!r})"),
        (socket.SOCK_STREAM, f"socket.socket(1).bind('own'); os.remove('own'); os.link({path!r}, 'own')"),
    ):
        probe += "; socket.socket(1).connect('own')" * (kind == socket.SOCK_STREAM)
        with socket.socket(socket.AF_UNIX, kind) as server:
            server.bind(path)
            os.chmod(path, 0o777)
            os.chown(path, *(scratch / "w").stat()[4:6])
            if kind == socket.SOCK_STREAM:
                server.listen()
            same_user.shell(python(probe))
            assert not has_arrived(server), probe
            unconfined(python(probe))
            assert has_arrived(server), probe
        os.unlink(path)


def test_a_socket_is_bound_only_inside_the_grants(same_user, scratch, unconfined):
    probe = python(f"socket.socket(socket.AF_UNIX).bind('{scratch}/readable/s')")
    assert same_user.shell(probe).exit_code == 1 and not (scratch / "readable/s").exists()
    assert unconfined(probe).returncode == 0


def test_another_sandboxs_server_and_proxy_are_closed(client, session, unconfined):
    serve = """
        s = socket.create_server(("127.0.0.1", 0))
        open("new", "w").write(f"{s.getsockname()[1]} {os.environ['HTTP_PROXY'].split(':')[2]}")
        os.rename("new", "ports"); signal.pause()
    """
    session.spawn(python(serve))
    eventually(lambda: session.exists("ports"))
    server, proxy = (
        python(f"socket.create_connection(('127.0.0.1', {p}))") for p in session.read("ports").split()
    )
    assert [session.shell(probe).exit_code for probe in (server, proxy, proxy)] == [0, 0, 0]
    with client.create() as other:
        for stranger in (other, session.narrow({"filesystem": {"workspace": "read"}})):
            assert [stranger.shell(probe).exit_code for probe in (server, proxy)] == [1, 1]
    assert [unconfined(probe).returncode for probe in (server, proxy)] == [0, 1]


@pytest.mark.parametrize("wish", [{"isolation": "os_hardened"}, {"filesystem": {"hide": [".env"]}}], ids=str)
def test_what_cannot_be_given_is_refused_with_the_remedy(session, wish):
    with pytest.raises(errors.Unenforceable, match="linux or container backend"):
        session.narrow(wish).shell("true")


def test_a_read_only_workspace_inside_a_writable_grant_is_refused(flavour, scratch, start):
    (scratch / "w").mkdir()
    flavour.own(scratch)
    daemon = start("--workspace", scratch / "w", profile=f'[filesystem]\nwrite = ["{scratch}"]\n')
    with pytest.raises(errors.Unenforceable, match="read-only"):
        daemon.client().session().narrow({"filesystem": {"workspace": "read"}}).shell("true")


def test_the_state_is_cut_out_of_a_readable_grant(flavour, scratch, start, unconfined):
    (scratch / "data").mkdir()
    (scratch / "w").mkdir()
    (scratch / "data" / "open").write_text("open\n")
    flavour.own(scratch)
    flags = ["--workspace", scratch / "w", "--state-dir", scratch / "data/state"]
    session = start(*flags, profile=f'[filesystem]\nread = ["{scratch}/data"]\n').client().session()
    probe = f"cd {scratch}/data; cat open state/keys; ls state"
    assert session.shell(probe).stdout == "open\n"
    assert "sessions" in unconfined(probe).stdout


@pytest.mark.backends("landlock-user-abi2")
def test_supervision_works_where_proc_hides_processes(start):
    need(os.geteuid() == 0, "needs root")
    hide = 'mount -t proc -o hidepid=2 none /proc && exec "$@"'
    session, marker = (
        start(prefix=["unshare", "--mount", "sh", "-c", hide, "-"]).client().create(),
        unique_sleep(),
    )
    assert session.shell(python(WORKS["tuning and stopping children"])).exit_code == 0
    assert session.shell(f"setsid sleep {marker} & wait", timeout=0.3).timed_out
    eventually(lambda: not processes_named(marker))
    session.spawn(["sleep", marker], pty=(24, 80))
    eventually(lambda: processes_named(marker))
    session.destroy()
    assert not processes_named(marker)
