"""The errors of the protocol, each with its code and HTTP status.

The guest, the daemon and the client all raise these, so an error is the same wherever it is caught.
File errors are also the built-in ones.
"""

import errno
from typing import Any, ClassVar

BY_CODE: dict[str, type["SandboxError"]] = {}


class SandboxError(Exception):
    """A call failed. The message says what happened and what to do; `details` holds any further facts."""

    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 500

    def __init_subclass__(cls) -> None:
        BY_CODE.setdefault(cls.code, cls)

    def __init__(self, message: str, /, **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.details = details
        self.errno = getattr(errno, str(details.get("errno")), None)

    def __str__(self) -> str:
        return self.message

    def to_wire(self) -> dict[str, Any]:
        return {"code": self.code, "message": self.message, **self.details}


class BadRequest(SandboxError, ValueError):
    code, status = "bad_request", 400


class Unauthorized(SandboxError):
    code, status = "unauthorized", 401


class OutsideWorkspace(SandboxError, PermissionError):
    code, status = "outside_workspace", 403


class ExceedsCeiling(SandboxError, PermissionError):
    code, status = "exceeds_ceiling", 403


class Denied(SandboxError, PermissionError):
    code, status = "denied", 403


class PermissionDenied(SandboxError, PermissionError):
    code, status = "permission_denied", 403


class NotFound(SandboxError, FileNotFoundError):
    code, status = "not_found", 404


class SessionGone(SandboxError):
    code, status = "session_gone", 404


class MethodNotAllowed(SandboxError):
    code, status = "method_not_allowed", 405


class AlreadyExists(SandboxError, FileExistsError):
    code, status = "already_exists", 409


class NotEmpty(SandboxError, OSError):
    code, status = "not_empty", 409


class IsDirectory(SandboxError, IsADirectoryError):
    code, status = "is_directory", 409


class NotDirectory(SandboxError, NotADirectoryError):
    code, status = "not_directory", 409


class TooLarge(SandboxError):
    code, status = "too_large", 413


class BadRange(SandboxError):
    code, status = "bad_range", 416


class NotText(SandboxError, UnicodeError):
    code, status = "not_text", 422


class NotRegularFile(SandboxError, OSError):
    code, status = "not_regular_file", 422


class Busy(SandboxError):
    """A cap is reached. Nothing was done, so the call can be sent again."""

    code, status = "busy", 429


class Unenforceable(SandboxError):
    code, status = "unenforceable", 501


class GuestLost(SandboxError):
    """The guest died or was restarted during the call. The next call gets a new one."""

    code, status = "guest_lost", 502


class Unavailable(SandboxError):
    """The node cannot take the call now. Nothing was done, so it can be sent again."""

    code, status = "unavailable", 503


class NoSpace(SandboxError, OSError):
    code, status = "no_space", 507


class Unreachable(SandboxError, ConnectionError):
    """The client could not reach the daemon, or lost it during a call."""

    code, status = "unreachable", 502


_BY_ERRNO: dict[int | None, type[SandboxError]] = {
    errno.ENOENT: NotFound,
    errno.ELOOP: NotFound,
    errno.EEXIST: AlreadyExists,
    errno.ENOTEMPTY: NotEmpty,
    errno.EISDIR: IsDirectory,
    errno.ENOTDIR: NotDirectory,
    errno.EACCES: PermissionDenied,
    errno.EPERM: PermissionDenied,
    errno.EROFS: PermissionDenied,
    errno.EBUSY: PermissionDenied,
    errno.ENXIO: NotRegularFile,
    errno.ENOSPC: NoSpace,
    errno.EDQUOT: NoSpace,
    errno.EFBIG: TooLarge,
    errno.E2BIG: TooLarge,
    errno.EINVAL: BadRequest,
    errno.EPIPE: BadRequest,
    errno.ENAMETOOLONG: BadRequest,
    errno.EAGAIN: Busy,
    errno.EMFILE: Busy,
}


def describe(error: BaseException, doing: str) -> SandboxError:
    """Any failure as an error of the protocol. `doing` completes "cannot ...", as in "read a.txt"."""
    if isinstance(error, SandboxError):
        return error
    if isinstance(error, OSError) and error.errno:
        kind = _BY_ERRNO.get(error.errno, SandboxError)
        return kind(f"cannot {doing}: {error.strerror}", errno=errno.errorcode.get(error.errno))
    if isinstance(error, RecursionError):
        return BadRequest(f"cannot {doing}: it is nested too deeply")
    return SandboxError(f"cannot {doing}: {type(error).__name__}")


def from_wire(error: dict[str, Any]) -> SandboxError:
    details = dict(error)
    kind = BY_CODE.get(str(details.pop("code", "")), SandboxError)
    return kind(str(details.pop("message", "the call failed")), **details)
