"""Folders as tar streams, for the guest and the client alike.

An archive is never trusted: only files, folders and links come out of it, all beneath the target, and
nothing is written through a link, whether the archive brought it or it was there before.
"""

import os
import shutil
import stat
import tarfile
from collections.abc import Callable
from typing import IO

from sandboxd.errors import BadRequest, NotDirectory

_BLOCK = 1 << 18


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
    inward_links_only: bool = False,
) -> list[str]:
    """Extract into a real folder, and return the links that were refused. `write` stores one file whole."""
    os.makedirs(folder, exist_ok=True)
    links: dict[str, str] = {}
    real_folders = {folder}
    try:
        with tarfile.open(fileobj=source, mode="r|*", bufsize=_BLOCK, tarinfo=_WholeHeader) as archive:
            for member in archive:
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
    return _make_links(folder, links, inward_links_only)


def _make_links(folder: str, links: dict[str, str], inward_only: bool) -> list[str]:
    """Links come last, since where one leads can depend on all the others."""
    refused = [path for path, target in links.items() if inward_only and os.path.isabs(target)]
    made = [path for path in links if path not in refused]
    try:
        for path in made:
            _clear(path)
            os.symlink(links[path], path)
    finally:
        while inward_only and (outward := [path for path in made if _leads_out(path, folder)]):
            for path in outward:
                os.unlink(path)
            refused += outward
    return sorted(os.path.relpath(path, folder) for path in refused)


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


def _place(folder: str, name: str, real_folders: set[str]) -> str:
    """Where a member goes, with every folder on the way made and known not to be a link."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    foreign = os.sep != "/" and any(mark in name for mark in "\\:")
    if name.startswith("/") or ".." in parts or foreign:
        raise BadRequest(f"the member {name!r} would land outside the target")
    path = folder
    for part in parts:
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
    partial = os.path.join(os.path.dirname(path), f".partial-{os.urandom(8).hex()}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode & 0o755)) as file:
            shutil.copyfileobj(content, file, _BLOCK)
        os.replace(partial, path)
    finally:
        _clear(partial)
