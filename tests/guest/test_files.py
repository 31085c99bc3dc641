import io
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import errors
from tests.rig import eventually


def test_a_write_keeps_the_mode_and_follows_a_link(session):
    session.shell('echo old > f; chmod 751 f; ln -s f near; ln -s "$PWD/f" far; ln -s d/new dangling')
    for link in ("near", "far"):
        session.write(link, link)
        assert (session.read("f"), session.stat("f").mode, session.stat(link).is_symlink) == (
            link,
            0o751,
            True,
        )
    session.write("dangling", "made")
    assert session.read("d/new") == "made"


def test_permission_bits_bind_file_operations(session):
    session.shell("echo kept > read-only; chmod 444 read-only; touch shut; chmod 0 shut")
    with pytest.raises(PermissionError) as refusal:
        session.write("read-only", "new")
    assert refusal.value.details["errno"] == "EACCES" and session.read("read-only") == "kept\n"
    with pytest.raises(PermissionError):
        session.read("shut")


def test_a_running_program_can_be_replaced(session):
    session.shell("cp /bin/sleep sleep")
    session.spawn(["./sleep", "300"])
    session.write("sleep", "echo new")
    assert session.shell("./sleep").stdout == "new\n"


def test_a_fifo_is_an_immediate_error(session):
    session.shell("mkfifo pipe")
    for call in (
        session.read,
        session.read_bytes,
        lambda p: session.write(p, "x"),
        lambda p: session.edit(p, "a", "b"),
    ):
        with pytest.raises(errors.NotRegularFile):
            call("pipe")
    assert session.grep("x") == []


def test_a_name_that_is_not_utf8_can_be_listed_and_used(session):
    session.shell(r"echo content > $'caf\xe9'; ln -s loop loop")
    name, _ = session.readdir()
    assert name.startswith("caf") and session.read(name) == "content\n"
    assert [entry.name for entry in session.entries()] == [name, "loop"]
    assert session.grep("content")[0].path == name
    assert not session.exists("loop")
    session.rm(name)
    with pytest.raises(FileNotFoundError):
        session.read(name)


def test_no_link_leads_a_file_operation_outside(session):
    session.shell("ln -s /etc out; ln -s loop loop; ln -s /etc/passwd file; ln -s /proc/self/mem memory")
    for path in ("out/passwd", "file", "memory", "missing/../file", "/dev/null"):
        for call in (session.read, lambda p: session.write(p, "x"), session.exists):
            with pytest.raises(errors.OutsideWorkspace):
                call(path)
    with pytest.raises(errors.NotFound):
        session.read("loop/../file")
    assert session.grep("root") == [] and "out/passwd" not in session.glob("**")


def test_the_home_and_temp_folders_are_reachable(session):
    home, tmp = session.shell("echo $HOME $TMPDIR").stdout.split()
    session.write("d/f", "moved")
    session.move("d", f"{tmp}/d")
    session.move(f"{tmp}/d/f", f"{home}/f")
    assert session.shell("cat ~/f; ls").stdout == "moved"


@pytest.mark.native
def test_a_tree_deeper_than_any_path_can_be_removed(session):
    session.exec(["python3", "-c", "import os\nfor _ in range(3000): os.mkdir('deep'); os.chdir('deep')"])
    session.rm("deep", recursive=True)
    assert session.readdir() == []


@pytest.mark.native
def test_a_slow_pattern_is_cut_off_and_stalls_nothing(session):
    session.write("a", "x1\n" + "x" * 100 + "\n")
    found = session.grep(r"(x+x+)+\d|x1", timeout=0.3)
    assert found.truncated and [match.line for match in found] == [1]
    with pytest.raises(errors.BadRequest, match="Python"):
        session.grep("[[:digit:]]")


@pytest.mark.native
def test_grep_numbers_lines_across_a_large_file(session):
    session.shell("seq 1000000 > numbers")
    assert [(m.line, m.text) for m in session.grep("^(1|500000|1000000)$")] == [
        (n, str(n)) for n in (1, 500000, 1000000)
    ]
    assert session.grep(r"1\s2") == []


def test_raw_bytes_go_up_and_down(session, scratch):
    data = os.urandom(5_000_001)
    (scratch / "up").write_bytes(data)
    (scratch / "up").chmod(0o755)
    session.upload(scratch / "up", "a b/ü?#%.bin")
    session.download("a b/ü?#%.bin", scratch / "down")
    assert (scratch / "down").read_bytes() == data and session.stat("a b/ü?#%.bin").mode == 0o755
    session.write("empty", b"")
    assert session.read_bytes("empty") == b""


@pytest.mark.native
@pytest.mark.parametrize(
    ("wanted", "status", "body"),
    [("2-4", 206, b"234"), ("7-", 206, b"789"), ("-2", 206, b"89"), ("8-99", 206, b"89"), ("10-", 416, None)],
)
def test_a_download_honours_range(daemon, session, wanted, status, body):
    session.write("f", "0123456789")
    answer = daemon.http("GET", f"/sessions/{session.id}/file?path=f", headers={"Range": f"bytes={wanted}"})
    assert answer.status == status and body in (None, answer.body)


@pytest.mark.native
def test_a_file_over_the_limit_is_refused_by_read_and_not_by_range(session):
    session.shell("truncate -s 200M big")
    with pytest.raises(errors.TooLarge, match="maxBytes"):
        session.read("big")
    assert session.read_range("big", 150 << 20, 2) == b"\0\0"


def test_an_upload_that_is_cut_changes_nothing(daemon, session):
    session.write("f", "old")
    with daemon.connection() as connection:
        headers = {"Authorization": f"Bearer {daemon.token}", "Content-Length": str(32 << 20)}
        connection.request("PUT", f"/sessions/{session.id}/file?path=f", bytes(16 << 20), headers)
        assert session.read("f") == "old"
    eventually(lambda: session.readdir() == ["f"])
    assert session.read("f") == "old"


def test_a_folder_goes_in_and_comes_out_the_same(session, scratch):
    source = scratch / "source"
    (source / "d" / "empty").mkdir(parents=True)
    (source / "d" / "run").write_text("#!/bin/sh\necho ran")
    (source / "d" / "run").chmod(0o755)
    (source / "link").symlink_to("d/run")
    os.link(source / "d" / "run", source / "twin")
    for _ in range(2):
        session.push(source, "repo")
    assert session.shell("repo/link").stdout == "ran\n"
    assert session.pull("repo", scratch / "copy") == []
    assert sorted(p.relative_to(scratch / "copy") for p in (scratch / "copy").rglob("*")) == sorted(
        p.relative_to(source) for p in source.rglob("*")
    )
    assert os.access(scratch / "copy" / "link", os.X_OK)


@pytest.mark.native
def test_pull_leaves_behind_links_that_lead_out(session, scratch):
    session.shell(
        "ln -s /etc absolute; ln -s ../.. up; ln -s . here; ln -s here/.. chained; touch f; ln -s f fine"
    )
    assert session.pull(".", scratch / "copy") == ["absolute", "chained", "up"]
    assert sorted(os.listdir(scratch / "copy")) == ["f", "fine", "here"]


@pytest.mark.native
@pytest.mark.parametrize("compression", ["", "gz"])
def test_an_uploaded_archive_may_be_compressed_and_must_be_whole(daemon, session, compression):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name in "ab":
            member = tarfile.TarInfo(name)
            member.size = 512
            archive.addfile(member, io.BytesIO(os.urandom(512)))
    route = f"/sessions/{session.id}/archive?path=in"
    for broken in (b"", b"not an archive", buffer.getvalue()[:1024]):
        assert daemon.http("PUT", route, broken).code == "bad_request"
    assert daemon.http("PUT", route, buffer.getvalue()).status == 200
    assert session.readdir("in") == ["a", "b"]


@pytest.mark.native
def test_concurrent_appends_all_land_whole(session):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda letter: session.write("log", letter * (1 << 20), append=True), "abcd"))
    text = session.read("log")
    assert sorted(text[at : at + (1 << 20)] for at in range(0, len(text), 1 << 20)) == [
        c * (1 << 20) for c in "abcd"
    ]


@pytest.mark.native
def test_pull_spares_the_users_own_links_hooks_and_config(session, scratch):
    (scratch / ".git" / "hooks").mkdir(parents=True)
    (scratch / ".git" / "config").write_text("mine")
    (scratch / "notes").write_text("mine")
    (scratch / "shared").symlink_to("../shared")
    session.push(scratch)
    assert session.pull(".", scratch) == []
    session.shell("echo x | tee -a .git/config .git/hooks/pre-commit .git/HEAD; ln -sf ../out notes")
    assert session.pull(".", scratch) == [".git/config", ".git/hooks/pre-commit", "notes"]
    assert [(scratch / name).read_text() for name in (".git/config", "notes", ".git/HEAD")] == [
        "mine",
        "mine",
        "x\n",
    ]
    assert sorted(os.listdir(scratch)) == [".git", "notes", "shared"] and not os.listdir(
        scratch / ".git/hooks"
    )


@pytest.mark.native
def test_odd_requests_get_a_clear_answer(session):
    session.shell("mkdir q; mkfifo q/pipe; truncate -s 32M nuls; printf 'foo\\nbar\\n' > text")
    for call, error in [
        (lambda: session.glob("{a,b}" * 2000), errors.BadRequest),
        (lambda: session.move("q", "q/a/b"), errors.BadRequest),
        (lambda: session.read("nuls"), errors.TooLarge),
        (lambda: session.call({"op": "ps", **dict.fromkeys(map(str, range(100)))}), errors.BadRequest),
    ]:
        with pytest.raises(error):
            call()
    assert session.readdir("q") == ["pipe"]
    assert [session.grep(pattern)[0].line for pattern in (r"foo(?!\s)", r"(?<!\s)bar", r"\Abar")] == [1, 2, 2]
    assert session.exec(["-c"]).exit_code == 127
