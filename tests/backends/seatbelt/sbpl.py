"""Reads the arguments of sandbox-exec, and answers as Seatbelt is documented to. It is a model, not a Mac."""

import fnmatch
import re

_TOKEN = re.compile(r';[^\n]*|#?"[^"]*"|[()]|[^\s()"]+')


class Profile:
    def __init__(self, arguments):
        cut = arguments.index("-p")
        assert set(arguments[:cut:2]) == {"-D"}
        self.parameters = dict(word.split("=", 1) for word in arguments[1:cut:2])
        self.text, self.command = arguments[cut + 1], arguments[cut + 2 :]
        self.forms = self._parse(iter(_TOKEN.findall(self.text)), top=True)

    def filters(self, operation, verdict="allow"):
        """Every filter of the rules that name this very operation."""
        rules = (form for form in self.forms if form[0] == verdict and operation in form)
        return [part for rule in rules for part in rule if isinstance(part, list)]

    def allows(self, operation, path):
        """The rules for the operation are asked first, then those for a wildcard. The last match wins."""
        for is_named in (operation.__eq__, lambda name: fnmatch.fnmatch(operation, name)):
            for verdict, *parts in reversed(self.forms):
                filters = [part for part in parts if isinstance(part, list)]
                named = any(is_named(part) for part in parts if isinstance(part, str))
                if named and (not filters or any(_matches(each, path) for each in filters)):
                    return verdict == "allow"
        return ["deny", "default"] not in self.forms

    def _parse(self, tokens, top=False):
        form = []
        for token in tokens:
            if token == ")":
                assert not top, "one bracket too many"
                return self.parameters[form[1]] if form[0] == "param" else form
            if token[0] != ";":
                form.append(self._parse(tokens) if token == "(" else token.removeprefix("#").strip('"'))
        assert top, "a bracket is left open"
        return form


def _matches(condition, path):
    match condition:
        case ["literal", other]:
            return path == other
        case ["subpath", folder]:
            return f"{path}/".startswith(folder.rstrip("/") + "/")
        case ["local" | "remote", "unix-socket", inner]:
            return _matches(inner, path)
    return False
