import json

import pytest
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments import get_environment
from minisweagent.models.test_models import DeterministicModel, make_output

from tests.harnesses.repair import FIX, TASK, TEST

pytestmark = pytest.mark.native
CLASS = {"environment_class": "sandboxd.adapters.mini_swe_agent.SandboxdEnvironment"}


def test_an_agent_fixes_a_test_and_cannot_write_outside(anywhere, repair):
    stock = get_config_from_spec("default")
    commands = [TEST, FIX, repair.trespass, TEST, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; git diff"]
    model = DeterministicModel(outputs=[make_output("", [{"command": text}], cost=0) for text in commands])
    with get_environment(stock["environment"] | CLASS) as environment:
        repair.seed(environment.session)
        agent = DefaultAgent(model, environment, **stock["agent"])
        outcome = agent.run(TASK)
        seen = [message["content"] for message in agent.messages[2:] if message["role"] == "user"]
        repair.check(seen, f"{repair.outside}: ", environment.session)
    assert outcome["exit_status"] == "Submitted" and "+    return a + b" in outcome["submission"]


def test_neither_a_trajectory_nor_a_prompt_can_hold_the_token(remote):
    with get_environment(CLASS | {"url": remote.url, "token": remote.token}) as environment:
        assert remote.token not in json.dumps([environment.serialize(), environment.get_template_vars()])
        assert environment.get_template_vars()["system"] == "Linux"


def test_a_timeout_and_a_refusal_are_observations(remote):
    with get_environment(CLASS | {"timeout": 0.2}) as environment:
        assert "timed out" in environment.execute({"command": "sleep 60"})["output"]
        assert "missing" in environment.execute({"command": "true"}, cwd="missing")["exception_info"]
