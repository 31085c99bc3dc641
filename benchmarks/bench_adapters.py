"""What each adapter adds to the client call beneath it. This needs the `harnesses` extra."""

import asyncio
import os

from benchmarks.harness import ECHO, daemon, interleave

AT_MOST = 1.2
TEXT = ECHO[-1]


def run(report):
    os.environ.update(MSWEA_SILENT_STARTUP="1", PYDANTIC_AI_NO_VERSION_CHECK="1")
    from sandboxd.adapters.deepagents import SandboxdSandbox
    from sandboxd.adapters.inspect_ai import SandboxdEnvironment as InspectEnvironment
    from sandboxd.adapters.mini_swe_agent import SandboxdEnvironment as MiniEnvironment
    from sandboxd.adapters.openai_agents import function_tools
    from sandboxd.adapters.pydantic_ai import SandboxdBackend
    from sandboxd.adapters.toolset import Toolset

    with daemon() as running, running.client().create() as session, asyncio.Runner() as runner:

        def compare(name, ours, beneath):
            times = interleave({"ours": ours, "beneath": beneath})
            report.times(f"{name} / the client's call", times["ours"], times["beneath"], AT_MOST)

        def compare_awaited(name, ours, beneath):
            """Ten calls a turn, so that starting the loop does not hide the difference."""

            async def ten(call):
                for _ in range(10):
                    await call()

            subjects = {"ours": lambda: runner.run(ten(ours)), "beneath": lambda: runner.run(ten(beneath))}
            times = interleave(subjects, batch=1)
            report.times(f"{name} / the client's call", times["ours"] / 10, times["beneath"] / 10, AT_MOST)

        toolset, deep, mini = Toolset(session), SandboxdSandbox(session), MiniEnvironment(session)
        compare(
            "toolset, a command",
            lambda: toolset.call("shell", {"command": TEXT}),
            lambda: session.shell(TEXT),
        )
        compare("deepagents, a command", lambda: deep.execute(TEXT), lambda: session.shell(TEXT))
        compare(
            "mini-swe-agent, a command", lambda: mini.execute({"command": TEXT}), lambda: session.shell(TEXT)
        )

        twin, backend, inspect = (
            runner.run(toolset.asynchronous()),
            SandboxdBackend(session),
            InspectEnvironment(toolset),
        )
        shell, arguments = function_tools(toolset)[0].on_invoke_tool, f'{{"command": "{TEXT}"}}'
        compare_awaited("OpenAI Agents, a command", lambda: shell(None, arguments), lambda: twin.shell(TEXT))
        compare_awaited("pydantic-ai, a command", lambda: backend.run(ECHO), lambda: twin.exec(ECHO))
        compare_awaited("Inspect, a command", lambda: inspect.exec(ECHO), lambda: twin.exec(ECHO))

        session.write("file", f"{'x' * 39}\n" * 25)
        compare(
            "toolset, a 1 KB read",
            lambda: toolset.call("read", {"path": "file"}),
            lambda: session.read("file"),
        )
        compare_awaited(
            "pydantic-ai, a 1 KB read", lambda: backend.read_bytes("file"), lambda: twin.read_bytes("file")
        )
        compare_awaited("Inspect, a 1 KB read", lambda: inspect.read_file("file"), lambda: twin.read("file"))
