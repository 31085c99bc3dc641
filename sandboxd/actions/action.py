"""An action's folder, read once: what is shown, pinned and run is always this one reading."""

import hashlib
import os

from sandboxd.actions.definition import SCRIPTS, Definition, parse_json
from sandboxd.actions.site import Program
from sandboxd.actions.sources import read_source
from sandboxd.errors import BadRequest, NotFound

DEFINITION = "action.json"


class Action:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.source = self._read(DEFINITION)
        try:
            self.definition = Definition.parse(parse_json(self.source.decode()))
        except BadRequest as error:
            raise BadRequest(f"{os.path.join(folder, DEFINITION)}: {error}") from None
        self.script: Program | None = None
        if script := self.definition.script:
            content = self._read(SCRIPTS[script.lang])
            self.script = Program(SCRIPTS[script.lang], _sha256(content), content)

    @property
    def program_name(self) -> str:
        """For an action with no script, what the sandbox must be asked for."""
        assert self.definition.command
        return self.definition.command.argv[0]

    @property
    def sha256(self) -> str:
        return _sha256(self.source)

    def digest(self, program: Program) -> str:
        """One SHA-256 for both: that of the definition's and the program's, each on a line."""
        return _sha256(f"{self.sha256}\n{program.sha256}\n".encode())

    def _read(self, name: str) -> bytes:
        path = os.path.join(self.folder, name)
        if not os.path.isfile(path):  # a FIFO would never end
            raise NotFound(f"{self.folder} has no file {name}")
        return read_source(path).encode()


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
