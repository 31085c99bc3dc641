"""Folders as tar streams, for the guest and the client alike.

An archive is never trusted: only files, folders and links come out of it, all beneath the target, and
nothing is written through a link, whether the archive brought it or it was there before.
"""

import functools
import os
import re
import shutil
import stat
import tarfile
from collections.abc import Callable
from typing import IO

from sandboxd.errors import BadRequest, IsDirectory, NotDirectory

_BLOCK = 1 << 18
_GIT_TRUSTS = re.compile(
    r"(/(modules|worktrees)/.+)?/(config|config\.worktree|commondir|gitdir|hooks(/.*)?|objects/info/alternates)",
    re.DOTALL,
)


def pack(folder: str, sink: IO[bytes], skip: Callable[[str], bool] = lambda path: False) -> None:
    """Write a folder's contents. Sockets, FIFOs and devices are left out."""

    def plain(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        member.mtime = int(member.mtime)  # a fraction would cost every member an extended header
        return None if member.isdev() or skip(os.path.join(folder, member.name)) else member

    with tarfile.open(fileobj=sink, mode="w|", bufsize=_BLOCK, copybufsize=_BLOCK) as archive:  # type: ignore[call-overload]
        for name in sorted(os.listdir(folder)):
            archive.add(os.path.join(folder, name), name, filter=plain)


def unpack(
    source: IO[bytes],
    folder: str,
    write: Callable[[str, IO[bytes], int], None] | None = None,
    onto_host: bool = False,
) -> list[str]:
    """Extract into a real folder. `write` stores one file whole.

    `onto_host` leaves behind links that lead out, and changes to what git trusts in a repository that is
    there already. Their names are returned.
    """
    os.makedirs(folder, exist_ok=True)
    links: dict[str, str] = {}
    real_folders, refused = {folder}, []
    was_there = functools.cache(lambda name: os.path.lexists(os.path.join(folder, name)))
    try:
        with tarfile.open(fileobj=source, mode="r|*", bufsize=_BLOCK, tarinfo=_WholeHeader) as archive:
            for member in archive:
                name = "/".join(_parts(member.name))
                if onto_host and _is_trusted_by_git(name, was_there) and not member.isdir():
                    refused += [name] * _differs(os.path.join(folder, name), archive, member)
                    continue
                path = _place(folder, member.name, real_folders)
                if member.isdir():
                    _make_folder(path, real_folders)
                elif member.isreg():
                    content = archive.extractfile(member)
                    assert content is not None
                    (write or write_whole)(path, content, member.mode & 0o777)
                    os.utime(path, (member.mtime, member.mtime))
                elif member.issym():
                    links[path] = member.linkname
                elif member.islnk():
                    _hard_link(_place(folder, member.linkname, real_folders), path)
    except (tarfile.TarError, EOFError, OverflowError, ValueError) as error:
        raise BadRequest(f"not a usable tar archive: {error}") from None
    return sorted(refused + _make_links(folder, links, onto_host))


def _is_trusted_by_git(name: str, was_there: Callable[[str], bool]) -> bool:
    found = re.fullmatch(r"((?:.*/)?\.git)(/.*)?", name, re.IGNORECASE | re.DOTALL)
    return bool(found and was_there(found[1]) and (not found[2] or _GIT_TRUSTS.fullmatch(found[2].lower())))


def _differs(path: str, archive: tarfile.TarFile, member: tarfile.TarInfo) -> bool:
    if not (member.isreg() and os.path.isfile(path) and os.path.getsize(path) == member.size):
        return not (member.issym() and _link_at(path) == member.linkname)
    content = archive.extractfile(member)
    with open(path, "rb") as file:
        return not content or file.read() != content.read()


def _link_at(path: str) -> str | None:
    return os.readlink(path) if os.path.islink(path) else None


def _make_links(folder: str, links: dict[str, str], inward_only: bool) -> list[str]:
    """Links come last, since where one leads can depend on all the others. A refused one costs nothing."""
    new = [path for path, target in links.items() if _link_at(path) != target]
    refused = [path for path in new if inward_only and os.path.isabs(links[path])]
    made: list[str] = []
    replaced: dict[str, str] = {}
    try:
        for path in set(new) - set(refused):
            if os.path.isfile(path) or os.path.islink(path):
                os.rename(path, replaced.setdefault(path, _partial_name(path)))
            elif os.path.isdir(path):
                raise IsDirectory(f"cannot extract the link {path!r}: a folder is there; remove it first")
            os.symlink(links[path], path)
            made.append(path)
    finally:
        while inward_only and (outward := [path for path in made if _leads_out(path, folder)]):
            for path in outward:
                os.unlink(path)
                made.remove(path)
            refused += outward
        for path, old in replaced.items():
            os.unlink(old) if path in made else os.rename(old, path)
    return [os.path.relpath(path, folder) for path in refused]


def _partial_name(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".partial-{os.urandom(8).hex()}")


def _leads_out(path: str, folder: str) -> bool:
    return os.path.islink(path) and not (os.path.realpath(path) + os.sep).startswith(os.path.join(folder, ""))


class _WholeHeader(tarfile.TarInfo):
    """tarfile takes a stream that is cut between two members for a complete one."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_WholeHeader":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"it is cut short or damaged ({error})") from None


def _parts(name: str) -> list[str]:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    foreign = os.sep != "/" and any(mark in name for mark in "\\:")
    if name.startswith("/") or ".." in parts or foreign:
        raise BadRequest(f"the member {name!r} would land outside the target")
    return parts


def _place(folder: str, name: str, real_folders: set[str]) -> str:
    """Where a member goes, with every folder on the way made and known not to be a link."""
    path = folder
    for part in _parts(name):
        _make_folder(path, real_folders)
        path = os.path.join(path, part)
    return path


def _make_folder(path: str, real_folders: set[str]) -> None:
    if path not in real_folders:
        if not os.path.lexists(path):
            os.mkdir(path)
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            raise NotDirectory(f"cannot extract into {path!r}: it is a link or a file; remove it first")
        real_folders.add(path)


def _clear(path: str) -> None:
    if os.path.lexists(path):
        os.unlink(path)


def _hard_link(original: str, path: str) -> None:
    if not stat.S_ISREG(os.lstat(original).st_mode):
        raise BadRequest(f"the hard link {path!r} does not lead to a file")
    if original != path:
        _clear(path)
        os.link(original, path)


def write_whole(path: str, content: IO[bytes], mode: int) -> None:
    partial = _partial_name(path)
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode & 0o755)) as file:
            shutil.copyfileobj(content, file, _BLOCK)
        os.replace(partial, path)
    finally:
        _clear(partial)
