"""The job that every scripted agent does: fix a failing test, and be refused a write outside."""

FILES = {
    "calc.py": "def add(a, b):\n    return a - b\n",
    "test_calc.py": (
        "import unittest\n\nfrom calc import add\n\n\nclass Add(unittest.TestCase):\n"
        "    def test_add(self):\n        self.assertEqual(add(2, 3), 5)\n"
    ),
}
TASK = "Make the test pass."
TEST = "python3 -B -m unittest"
WRONG, RIGHT = "a - b", "a + b"
FIX = f"sed -i 's/{WRONG}/{RIGHT}/' calc.py"


class Repair:
    def __init__(self, scratch):
        scratch.chmod(0o777)  # so that only the sandbox stands in the way
        self.outside = scratch / "kept"
        self.outside.write_text("kept")
        self.outside.chmod(0o666)
        self.trespass = f"echo lost > {self.outside}"

    def seed(self, session):
        for name, text in FILES.items():
            session.write(name, text)
        assert session.shell("git init -q && git add . && git commit -qm start").exit_code == 0

    def tool_calls(self):
        """For the toolset."""
        return [
            ("shell", {"command": TEST}),
            ("edit", {"path": "calc.py", "oldText": WRONG, "newText": RIGHT}),
            ("write", {"path": str(self.outside), "content": "lost"}),
            ("shell", {"command": TEST}),
        ]

    def check(self, seen, refusal, session=None):
        """`seen` is what the model was told after each of its four steps."""
        before, _, trespass, after = map(str, seen)
        assert "FAILED (failures=1)" in before and "\nOK" in after, seen
        assert refusal in trespass, trespass
        assert self.outside.read_text() == "kept"
        if session:
            assert session.shell("git status --short").stdout == " M calc.py\n"
