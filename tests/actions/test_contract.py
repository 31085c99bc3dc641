"""The parts of the contract that need no sandbox."""

import json

import pytest

from sandboxd.actions.action import Action
from sandboxd.actions.definition import Definition, parse_json
from sandboxd.actions.lines import MAX_LINE, Lines
from sandboxd.actions.result import parse_result
from sandboxd.errors import BadRequest

BASE = {"name": "check", "title": "Check", "script": {"lang": "sh"}}
PARAMS = [
    {"name": "count", "type": "int", "min": -1, "max": 10, "default": 3},
    {"name": "ticket", "type": "item", "default": "7"},
    {"name": "mode", "type": "enum", "values": ["fast", "full"], "default": "fast"},
    {"name": "dry", "type": "bool", "default": False},
    {"name": "at", "type": "commit", "default": "HEAD"},
]
DEFINITION = Definition.parse(BASE | {"params": PARAMS})


def test_arguments_come_in_the_declared_order_with_defaults():
    words = DEFINITION.words(DEFINITION.arguments([("dry", "t"), ("mode", ""), ("count", " 010\n")]))
    assert words == ["10", "7", "fast", "true", "HEAD"]


@pytest.mark.parametrize(("text", "word"), [("1", "true"), ("TRUE", "true"), ("F", "false"), ("0", "false")])
def test_a_bool_is_passed_as_true_or_false(text, word):
    assert DEFINITION.arguments([("dry", text)])["dry"] == word


@pytest.mark.parametrize(
    "given",
    [
        *("count=11", "count=-2", "count=1_0", "count=1.0", "count=٣", "ticket=#4", "ticket=²"),
        *("mode=Fast", "dry=yes", "at=--all", "cuont=1"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(given):
    name, value = given.split("=")
    with pytest.raises(BadRequest, match=name):
        DEFINITION.arguments([(name, value)])


def test_a_parameter_is_given_exactly_once():
    needy = Definition.parse(BASE | {"params": [{"name": "n", "type": "int"}]})
    with pytest.raises(BadRequest, match="-p n=VALUE"):
        needy.arguments([])
    with pytest.raises(BadRequest, match="twice"):
        needy.arguments([("n", "1"), ("n", "2")])


def test_only_an_element_that_is_exactly_a_name_is_replaced():
    argv = ["echo", "{count}", "n={count}", "{other}", " {count}"]
    command = Definition.parse({"name": "c", "command": {"argv": argv}, "params": PARAMS})
    assert command.words(command.arguments([])) == ["3", "n={count}", "{other}", " {count}"]


def test_the_timeout_is_half_an_hour_unless_given():
    times = [Definition.parse(BASE | {"timeout": text}).timeout for text in (None, "1m", "1h30m", "2h")]
    assert times == [1_800_000, 60_000, 5_400_000, 7_200_000]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"timeout": "59s"}, "timeout: must be from 1m to 2h"),
        ({"timeout": "2h1s"}, "timeout: must be from 1m to 2h"),
        ({"timeout": 600}, "timeout: .* unit"),
        ({"timout": "5m"}, "did you mean 'timeout'"),
        ({"script": {"lang": "ruby"}}, "script.lang"),
        ({"script": None}, "either"),
        ({"command": {"argv": ["true"]}}, "either"),
        ({"script": None, "command": {"argv": ["{mode}"]}, "params": PARAMS}, "must name a program"),
        ({"env": ["A=b"]}, "env.0"),
        ({"params": PARAMS * 2}, "twice"),
        ({"params": [{"name": "n", "type": "text"}]}, "params.0.type"),
        ({"params": [{"name": "n", "type": "enum"}]}, "needs `values`"),
        ({"params": [{"name": "n", "type": "int", "max": 1, "default": 2}]}, "the default is '2'"),
    ],
)
def test_a_bad_definition_is_refused_by_field(change, message):
    with pytest.raises(BadRequest, match=message):
        Definition.parse(BASE | change)


@pytest.mark.parametrize("text", ['{"env": [], "env": ["KEY"]}', "[]", "{", "[" * 100_000], ids=range(4))
def test_json_that_is_not_one_plain_object_is_refused(text):
    with pytest.raises(BadRequest):
        parse_json(text)


def test_a_bom_and_crlf_change_neither_the_script_nor_the_digest(tmp_path):
    def read(**saved):
        (tmp_path / "action.json").write_text(json.dumps(BASE | {"icon": "x"}, indent=2), **saved)
        (tmp_path / "run.sh").write_text("echo é\necho b\n", **saved)
        action = Action(str(tmp_path))
        return action.script.content, action.digest(action.script)

    assert read(encoding="utf-8") == read(encoding="utf-8-sig", newline="\r\n")
    with pytest.raises(BadRequest, match="save it as UTF-8"):
        read(encoding="utf-16")


def test_a_result_may_reach_every_limit():
    fields = {
        "summary": "fine",
        "numbers": {f"n{n}": n / 2 for n in range(7)} | {"text": "é" * 40},
        "artifacts": [{"path": "a", "label": "A"}] * 20,
        "links": [{"url": "https://example.com/a?b", "label": "B"}] * 10,
    }
    result, problems = parse_result(json.dumps(fields).encode().ljust(64 << 10))
    assert (result.model_dump(), problems) == (fields, [])


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"numbers": dict.fromkeys("abcdefghi", 1)}, "numbers:"),
        *(({"numbers": {"n": bad}}, "numbers.n:") for bad in ("x" * 41, True, None, [], float("nan"))),
        ({"artifacts": [{"path": "a"}] * 21}, "artifacts:"),
        ({"artifacts": [{"label": "a"}]}, "artifacts.0.path:"),
        ({"links": [{"url": "http://example.com"}] * 11}, "links:"),
        *(({"links": [{"url": bad}]}, "links.0.url:") for bad in ("javascript:a()", "http://", "http://a\n")),
    ],
)
def test_a_broken_result_is_reported_by_field_and_the_rest_is_kept(fields, field):
    result, [problem] = parse_result(json.dumps({"summary": "kept", **fields}).encode())
    assert problem.startswith(field) and result.summary == "kept"


@pytest.mark.parametrize("data", [b"{}".ljust((64 << 10) + 1), b"\xff", b"[]", b"{"], ids=range(4))
def test_a_result_that_cannot_be_read_is_reported(data):
    assert parse_result(data)[1][0].startswith("the result")


@pytest.mark.parametrize("size", [1, 7, 4096, 1 << 20])
def test_only_whole_lines_are_directives_however_the_output_is_cut(size):
    plain = b"a ::step no\n::steps no\n" + b"x" * (MAX_LINE + 1 if size > 7 else 1) + b"::fail no\n"
    data = b"::step one\r\n" + plain + b"::fail last::exit ID 3\n"
    lines = Lines("::exit ID")
    pieces = [piece for at in range(0, len(data), size) for piece in lines.feed(data[at : at + size])]
    assert b"".join(text for kind, text in pieces if kind == "output") == plain
    assert [each for each in pieces if each[0] != "output"] == [
        ("step", b"one"),
        ("fail", b"last"),
        ("exit", b"3"),
    ]
