"""`pretend.py CODE ARGUMENTS...` runs code with what Windows lacks taken away. On Windows it just runs it.

The libraries are loaded first and keep the real modules. Whatever is imported later gets stripped copies.
"""

import importlib
import sys
import types

_LIBRARIES = (
    "aiohttp asyncio concurrent.futures.thread ctypes getpass http.client pathlib pydantic.fields shutil ssl"
    " subprocess tarfile tempfile tqdm uuid webbrowser"
)
_ABSENT = (
    "fcntl grp pty pwd resource syslog termios tty"
    " docker h11 jwt landlock prometheus_client pyseccomp tomli_w uvloop"
)
_STRIPPED = {
    "os": "O_CLOEXEC O_DIRECTORY O_NOCTTY O_NOFOLLOW O_NONBLOCK O_PATH O_TMPFILE chown fchmod fork getegid"
    " geteuid getgid getpgid getpgrp getuid killpg openpty pread readv register_at_fork setsid statvfs"
    " sysconf tcgetpgrp uname",
    "select": "POLLIN epoll poll",
    "signal": "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 SIGWINCH alarm pthread_sigmask",
    "socket": "AF_UNIX MSG_DONTWAIT SO_REUSEPORT recv_fds send_fds",
    "sys": "",
}

if sys.platform != "win32":
    for name in _LIBRARIES.split():
        importlib.import_module(name)
    copies = {name: types.ModuleType(name) for name in _STRIPPED}
    for name, copy in copies.items():
        vars(copy).update(
            {k: v for k, v in vars(sys.modules[name]).items() if k not in _STRIPPED[name].split()}
        )
    copies["os"].name, copies["sys"].platform = "nt", "win32"
    sys.modules.update(copies | dict.fromkeys(_ABSENT.split()))
del sys.argv[0]
exec(sys.argv[0])
