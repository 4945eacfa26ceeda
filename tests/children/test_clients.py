"""Commands behind a stand-in for `docker`. `tests/containers` has the real one."""

import json
import os

import pytest

from tests.support.docker_events import events
from tests.support.sandbox import EXIT, TAIL_WAIT, event

pytestmark = pytest.mark.slow

# A container's name is what its engine says of it.
DOCKER = r"""#!/bin/sh
echo "$1" >> asked
case $* in
"exec gone"* | inspect*gone) echo "Error: No such container: gone" >&2; exit 1 ;;
*down*) echo "Cannot connect to the Docker daemon at unix:///d.sock." >&2; exit 1 ;;
exec*) shift 2; exec "$@" ;;
"run image") exit 137 ;;
events*one* | events*image=*) cat told; cat later >> told ;;
run*) echo $$ > server; while [ ! -e stopped ]; do sleep 0.01; done; exit 137 ;;
kill*) touch stopped ;;
inspect*slow) while [ ! -e answer ]; do sleep 0.01; done; echo '[{"State": {"OOMKilled": true}}]' ;;
inspect*odd) echo '[7' ;;
inspect*full) echo '[{"State": {"OOMKilled": true}, "HostConfig": {"Memory": 67108864}}]' ;;
inspect*) echo '[{"State": {"Running": true}}]' ;;
top*dying) echo "UID PID CMD"; echo "root 7 00:00:00 [docker-init]" ;;
top*box) echo "UID PID CMD"; echo "root 7 00:00:00 gunicorn: master [app:app]" ;;
get*) echo '{"status": {"containerStatuses": [{"state": {"terminated": {"reason": "OOMKilled"}}}]}}'
esac
"""
PRELUDE = """
import asyncio, contextlib, shlex, signal, subprocess, threading
def on(container, script):
    return ["docker", "exec", container, "sh", "-c", script]
"""


@pytest.fixture(autouse=True)
def docker(box):
    (box.folder / "docker").write_text(DOCKER)
    (box.folder / "kubectl").write_text(DOCKER.replace("shift 2", "shift 3"))
    for name in ("docker", "kubectl"):
        (box.folder / name).chmod(0o755)
    box.environ["PATH"] = f"{box.folder}:{os.environ['PATH']}"


def child_of(box, tool):
    (child,) = [span for span in box.receiver.spans if span.parent_id == box.call(tool).span_id]
    return child


def test_a_clients_pid_wait_and_kill_are_not_the_commands(box):
    code = """
        with sandbox.tool_call("plain"), contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(on("box", "echo begun; exec sleep 60"), timeout=0.5)
        result = sandbox.run(on("box", "exec sleep 60"), tool="run", timeout=0.5, check=False)
        assert result.returncode == -15
    """
    assert box.worker(code, prelude=PRELUDE).returncode == 0
    for tool in ("plain", "run"):
        child = child_of(box, tool)
        assert child.status_message == (
            f"Tool '{tool}': sh timed out after 0.5s; "
            "only its client was stopped, so it may still be running."
        )
        assert (child.name, child.attributes["sandbox.client"]) == ("sh", "docker")
        assert "sandbox.process.snapshot" not in [each.name for each in child.events]
        said = {*child.attributes, *event(child, EXIT)}
        said |= {name for line in box.lines(span=child) for name in line.attributes}
        assert not said & {"process.pid", "sandbox.exit.cpu_time", "sandbox.exit.signal"}


def test_the_engine_is_asked_only_after_a_kill_or_a_refusal(box):
    code = """
        for name in ("box", "full", "odd", "gone", "dying"):
            with sandbox.tool_call(name):
                subprocess.run(on(name, "exit 137"), capture_output=True)
        with sandbox.tool_call("pod"):
            subprocess.run(["kubectl", "exec", "pod", "--", "sh", "-c", "exit 137"])
        os.remove("asked")
        with sandbox.tool_call("fails"):
            subprocess.run(on("full", "echo bad; exit 1"), capture_output=True)
    """
    box.worker(code, prelude=PRELUDE)
    tools = ("box", "full", "odd", "gone", "pod", "dying")
    assert [child_of(box, tool).attributes["sandbox.failure.reason"] for tool in tools] == [
        *("killed", "out_of_memory", "killed", "sandbox_unavailable", "out_of_memory"),
        "sandbox_unavailable",
    ]
    assert "memory limit is 64" in box.call("full").status_message
    assert (
        "docker exited with code 1; its container is gone" in child_of(box, "gone").status_message
    )
    assert (box.folder / "asked").read_text() == "exec\n"


@pytest.mark.parametrize(
    ("words", "first", "later", "reason"),
    [
        ("exec one sh -c 'exit 137'", "exec_start:a exec_die:a:137", "oom", "out_of_memory"),
        (
            "exec one sh -c 'exit 137'",
            "exec_start:a exec_die:a:137",
            "oom exec_die:b:137",
            "killed",
        ),
        ("exec one sh -c 'exit 137'", "exec_start:a oom@one0", "oom@one0", "killed"),
        ("run image", "start die", "oom", "out_of_memory"),
        ("run image", "start die", "die@two oom", "out_of_memory"),
        ("run image", "start die", "oom@two die@two", "killed"),
    ],
)
def test_an_oom_event_that_comes_after_the_first_look(box, words, first, later, reason):
    lines = [json.dumps(each) + "\n" for each in events(f"{first} {later}")]
    (box.folder / "told").write_text("".join(lines[:2]))
    (box.folder / "later").write_text("".join(lines[2:]))
    code = f"""
        with sandbox.tool_call("t"):
            subprocess.run(["docker", *shlex.split({words!r})])
    """
    box.worker(code, prelude=PRELUDE)
    assert child_of(box, "t").attributes["sandbox.failure.reason"] == reason


@pytest.mark.parametrize(("later", "reason"), [("oom", "out_of_memory"), ("oom@one0", "killed")])
def test_a_librarys_engine_is_asked_again_too(box, later, reason):
    first = "exec_start:a oom@one0 exec_die:a:137"
    code = f"""
        from otel_sandbox.integration import command, tool_use
        answers = iter({[events(first), events(f"{first} {later}")]})
        with tool_use("t"), command("make", remote=True) as running:
            running.report(exit_code=137, engine=lambda: (dict(Id="one-id"), next(answers)))
    """
    box.worker(code)
    assert box.call("t").attributes["sandbox.failure.reason"] == reason


def test_an_interrupt_does_not_wait_for_the_engine_and_loses_no_exit(box):
    code = """
        import traceback
        def interrupt(main=threading.get_ident()):
            stack = []
            while stack[-3:] != ["finding", "wait", "wait"]:
                time.sleep(0.01)
                stack = [at.name for at in traceback.extract_stack(sys._current_frames()[main])]
            signal.pthread_kill(main, signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt), sandbox.tool_call("slow"):
            threading.Thread(target=interrupt).start()
            subprocess.run(on("slow", "exit 137"))
        open("answer", "w").close()
        while "events" not in open("asked").read():  # Never, had the first question timed out.
            time.sleep(0.01)
    """
    assert box.worker(code, prelude=PRELUDE).returncode == 0
    child = child_of(box, "slow")
    assert event(child, EXIT)["process.exit.code"] == 137
    assert child.attributes["sandbox.failure.reason"] == "killed"


def test_a_refusal_is_the_clients_even_where_the_engine_is_not_asked(box):
    code = """
        with sandbox.tool_call("down"):
            subprocess.run(["env", *on("down", "make")], capture_output=True)
    """
    box.worker(code, prelude=PRELUDE)
    assert child_of(box, "down").status_message == "Tool 'down': docker exited with code 1."


def test_an_event_loop_goes_on_while_the_engine_is_asked(box):
    code = """
        async def answer():
            while not (os.path.exists("asked") and "inspect" in open("asked").read()):
                await asyncio.sleep(0.01)
            open("answer", "w").close()
        async def main():
            task = asyncio.create_task(answer())
            with sandbox.tool_call("slow"):
                await (await asyncio.create_subprocess_exec(*on("slow", "exit 137"))).wait()
        asyncio.run(main())
    """
    box.worker(code, prelude=PRELUDE)
    assert box.call("slow").attributes["sandbox.failure.reason"] == "out_of_memory"


def test_a_harness_has_its_result_before_the_engine_answers(box):
    code = """
        from otel_sandbox.integration import command, tool_use
        async def provider():
            code = await (await asyncio.create_subprocess_exec(*on("slow", "exit 137"))).wait()
            asyncio.get_running_loop().call_soon(lambda: open("answer", "w").close())
            return code
        async def main():
            with tool_use("slow"), command("exit 137") as running:
                running.report(exit_code=await running.through(provider()))
        asyncio.run(main())
    """
    box.worker(code, prelude=PRELUDE)
    assert box.call("slow").attributes["sandbox.failure.reason"] == "out_of_memory"
    assert child_of(box, "slow").name == "sh"


def test_an_engine_that_never_answers_is_given_up(box):
    code = """
        with sandbox.tool_call("slow"):
            subprocess.run(on("slow", "exit 137"))
    """
    box.worker(code, prelude=PRELUDE, env={TAIL_WAIT: "1"})
    assert child_of(box, "slow").attributes["sandbox.failure.reason"] == "killed"


def test_a_providers_clean_stop_is_no_failure(box):
    code = """
        with sandbox.rollout("a") as rollout:
            server = subprocess.Popen(["docker", "run", "--name", "box", "image", "serve"])
            shell = subprocess.Popen(on("box", "exec sleep 60"))
            with sandbox.tool_call("work"):
                pass
            shell.kill(), shell.wait()
            subprocess.run(["docker", "kill", "box"]), server.wait()
        print(rollout.verdict)
    """
    assert box.worker(code, prelude=PRELUDE).stdout == b"valid\n"
    assert not [span.name for span in box.receiver.spans if span.status_message]
    assert [span.name for span in box.receiver.spans if "sandbox.helper" in span.attributes] == [
        "docker"
    ]


def test_a_providers_timeout_and_its_helpers_leave_one_child(box):
    code = """
        from otel_sandbox.integration import command, tool_use
        with tool_use("bash"), command("sleep 60") as running:
            words = ["docker", "exec", "box", "timeout", "-k", "5s", "0.1s", "sleep", "60"]
            subprocess.run(words, capture_output=True)
            subprocess.run(["docker", "inspect", "gone"], capture_output=True)
            running.report(timed_out=True)
    """
    box.worker(code, prelude=PRELUDE)
    assert box.call("bash").status_message == "Tool 'bash': sleep timed out after 0.1s."
    assert {span.name for span in box.receiver.spans} == {"execute_tool bash", "sleep", "docker"}
    assert box.span("docker").attributes["sandbox.helper"]
    assert not box.text()


def test_a_client_in_a_pipeline_waits_for_its_command(box):
    (box.folder / "docker").write_text("#!/bin/sh\nmkfifo never; echo > ready; read x <> never\n")
    code = """
        with sandbox.tool_call("piped"):
            shell = subprocess.Popen("docker exec a b | cat", shell=True, start_new_session=True)
            while not os.path.exists("ready"):
                time.sleep(0.01)
            try:
                shell.wait(0.3)
            except subprocess.TimeoutExpired:
                os.killpg(shell.pid, 9), shell.wait()
    """
    box.worker(code, prelude=PRELUDE)
    summary = event(box.call("piped"), "sandbox.process.snapshot")["sandbox.snapshot.summary"]
    assert "was waiting for a command that runs elsewhere" in summary
