import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests

from sandboxd.adapters.deepagents import SandboxdSandbox
from tests.conftest import NATIVE, open_folder
from tests.harnesses.repair import RIGHT, TASK, TEST, WRONG
from tests.rig.daemon import Daemon

# What deepagents' own base class fails, whatever the sandbox beneath it.
_RELATIVE = "the suite expects relative paths, and BaseSandbox.glob gives absolute ones"
BASE_CLASS_FAILS = {
    "test_glob": _RELATIVE,
    "test_glob_basic_pattern": _RELATIVE,
    "test_glob_hidden_files_explicitly": _RELATIVE,
    "test_glob_with_character_class": _RELATIVE,
    "test_glob_with_question_mark": _RELATIVE,
    "test_glob_with_directories": "the suite expects folders, and BaseSandbox.glob gives only files",
    "test_write_existing_file_fails": "the suite expects a refusal, and deepagents' write overwrites",
}


@pytest.fixture(scope="module")
def shared_sandbox():
    with (
        open_folder() as folder,
        Daemon(NATIVE, folder) as daemon,
        SandboxdSandbox(url=daemon.url, token=daemon.token) as sandbox,
    ):
        yield sandbox


@pytest.fixture(autouse=True)
def _expected_failures(request):
    if reason := BASE_CLASS_FAILS.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


@pytest.mark.anyio
@pytest.mark.filterwarnings("ignore:Class-scoped fixtures defined as instance methods")  # the suite's own
class TestSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, shared_sandbox):
        return shared_sandbox


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


@pytest.mark.native
def test_an_agent_fixes_a_test_and_cannot_write_outside(anywhere, repair):
    with SandboxdSandbox() as sandbox:
        repair.seed(sandbox.session)
        source = f"{sandbox.session.info()['workspace']}/calc.py"
        calls = [
            ("execute", {"command": TEST}),
            ("edit_file", {"file_path": source, "old_string": WRONG, "new_string": RIGHT}),
            ("write_file", {"file_path": str(repair.outside), "content": "lost"}),
            ("execute", {"command": TEST}),
        ]
        turns = [
            AIMessage("", tool_calls=[{"name": name, "args": args, "id": str(at)}])
            for at, (name, args) in enumerate(calls)
        ]
        agent = create_deep_agent(Scripted(messages=iter([*turns, AIMessage("done")])), backend=sandbox)
        messages = agent.invoke({"messages": [("user", TASK)]})["messages"]
        repair.check(
            [m.content for m in messages if m.type == "tool"], "outside the workspace", sandbox.session
        )


@pytest.mark.native
def test_a_refused_command_is_a_result(remote):
    with SandboxdSandbox(policy={"ops": ["read"]}) as sandbox:
        response = sandbox.execute("true")
    assert response.exit_code == 126 and "exceeds_ceiling" in response.output
