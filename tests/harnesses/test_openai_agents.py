import pytest
from agents import Agent, Runner, ToolCallOutputItem
from agents.testing import ScriptedModel, assistant_message, function_call

from sandboxd.adapters.openai_agents import function_tools
from sandboxd.adapters.toolset import Toolset
from tests.harnesses.repair import TASK

pytestmark = [pytest.mark.native, pytest.mark.anyio]


async def test_an_agent_fixes_a_test_and_cannot_write_outside(anywhere, repair):
    turns = [[function_call(*call, call_id=str(at))] for at, call in enumerate(repair.tool_calls())]
    with Toolset() as toolset:
        repair.seed(toolset.session)
        model = ScriptedModel([*turns, [assistant_message("done")]])
        result = await Runner.run(Agent("coder", model=model, tools=function_tools(toolset)), TASK)
        seen = [item.output for item in result.new_items if isinstance(item, ToolCallOutputItem)]
        repair.check(seen, "outside_workspace", toolset.session)
