"""The snippets of docs/harnesses.md, run as they stand."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.rig import need_programs
from tests.rig.daemon import run

pytestmark = pytest.mark.native
PAGE = (Path(__file__).parents[2] / "docs/harnesses.md").read_text()
SNIPPETS = {
    section.partition("\n")[0]: found.groups()
    for section in PAGE.split("\n## ")
    if (found := re.search(r"```(\w+)\n(.*?)```", section, re.DOTALL))
}
RUNNERS = {"python": [sys.executable, "-c"], "sh": ["sh", "-c"], "js": ["node", "--input-type=module", "-e"]}
# Its output is not in its text, so only running it can print the answer.
COMMAND = "echo $((6 * 7))-ran"
MODELS = {
    "pydantic-ai": """
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
parts = iter([ToolCallPart("shell", arguments), TextPart("done")])
model = FunctionModel(lambda *_: ModelResponse([next(parts)]))
""",
    "Inspect": """
from inspect_ai.model import ModelOutput, ModelUsage, get_model
outputs = [ModelOutput.for_tool_call("m", "bash", arguments), ModelOutput.from_content("m", "done")]
outputs[0].usage = outputs[1].usage = ModelUsage()
model = get_model("mockllm/model", custom_outputs=outputs)
""",
    "deepagents": """
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
GenericFakeChatModel.bind_tools = lambda self, *_, **__: self
call = AIMessage("", tool_calls=[{"name": "execute", "args": arguments, "id": "1"}])
model = GenericFakeChatModel(messages=iter([call, "done"]))
""",
    "OpenAI Agents SDK": """
from agents.testing import ScriptedModel, assistant_message, function_call
model = ScriptedModel([[function_call("shell", arguments, call_id="1")], [assistant_message("done")]])
""",
    "mini-swe-agent": """
from minisweagent.models.test_models import DeterministicModel, make_output
command = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; " + arguments["command"]
model = DeterministicModel(outputs=[make_output("", [{"command": command}])])
""",
}


@pytest.mark.parametrize("heading", [name for name, (language, _) in SNIPPETS.items() if language in RUNNERS])
def test_a_snippet_runs_and_exits_cleanly(remote, heading, tmp_path):
    language, code = SNIPPETS[heading]
    need_programs(RUNNERS[language][0], "curl")
    if heading in MODELS:
        code = f"arguments = { {'command': COMMAND}!r}{MODELS[heading]}{code}"
    client = remote.client()
    before = {session["id"] for session in client.sessions()}
    done = run([*RUNNERS[language], code], cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert ("42-ran" if heading in MODELS else "hello") in done.stdout
    left = [s["labels"] for s in client.sessions() if s["id"] not in before and s["name"] != "default"]
    assert left == [{"adapter": "pydantic-ai"}] * (heading == "pydantic-ai")


def test_the_mcp_config_starts_a_server(flavour, scratch):
    server = json.loads(SNIPPETS["MCP"][1])["mcpServers"]["here"]
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    }
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})
    done = run(
        [Path(sys.executable).with_name(server["command"]), *server["args"]],
        cwd=scratch,
        input=f"{request}\n",
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["result"]["serverInfo"]["name"] == "sandboxd"
