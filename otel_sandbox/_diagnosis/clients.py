"""Command lines such as `docker exec` and `ssh`, whose process only stands for a command elsewhere.

Its pid, its CPU time, what it waits for and the signal that ends it say nothing of that command.
Only the engine can tell why the command was killed, or that its container was lost.
"""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, Final, NamedTuple

from otel_sandbox._diagnosis import limits
from otel_sandbox._diagnosis.exit_report import SHELLS
from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._diagnosis.shell import Shape
from otel_sandbox._schema import ProcessExit

_ENGINES: Final = ("docker", "podman", "nerdctl", "docker-compose", "podman-compose")
_CLUSTERS: Final = ("kubectl", "oc", "lxc", "incus")
PROGRAMS: Final = frozenset((*_ENGINES, *_CLUSTERS, "ssh"))
# These only type a command into a terminal, so their own end says nothing of it.
TYPISTS: Final = ("tmux", "screen")
_STOPS: Final = ("kill", "stop", "rm", "down")

# An engine has hundreds of options whose value is the next word, and few others.
_ENGINE_SWITCH: Final = LazyPattern(
    r"-[ditTPqD]*(?:[^-ditTPqD].+)?$"
    r"|--(?:debug|tls|tlsverify|remote|compatibility|dry-run|all-resources|verbose"
    r"|detach|interactive|tty|no-(?!proxy)\S+|privileged|rm|rmi|init|read-only|publish-all|quiet\S*"
    r"|oom-kill-disable|sig-proxy|disable-content-trust|use-\S+|build|service-ports|replace"
    r"|remove-orphans|env-host|rootfs)$"
)
_DETACHED: Final = LazyPattern(r"-[itTPq]*d|--detach$")
_CLUSTER_SWITCH: Final = LazyPattern(
    r"-[itqT]*(?:[^-itqT].+)?$|--(?:stdin|tty|quiet|insecure-\S+|force-\S+|disable-\S+)$"
)
_SSH_WITH_VALUE: Final = LazyPattern(r"-[46AaCfGgKkMNnqsTtVvXxYy]*[BbcDEeFIiJLlmOoPpQRSWw]$")
_SCRIPT: Final = LazyPattern(rf"[\s(]*(?:[^\s;&|]+ ){{0,6}}?(?:\S*/)?(?:{'|'.join(PROGRAMS)}) ")
# Programs that start the rest of their words, and their options that take a value.
_LAUNCHERS: Final = {
    "sudo": ("-u", "-g"),
    "env": ("-u", "-C"),
    "nice": ("-n",),
    "nohup": (),
    "sshpass": ("-p", "-f", "-d", "-P"),
}
_ASSIGNMENT: Final = LazyPattern(r"\w+=")
_SECONDS: Final = LazyPattern(r"(\d+(?:\.\d+)?)s?$")

KILLED: Final = 137  # 128 + SIGKILL
# How long before a container's end the kill that caused it may have been, and a pod's clock off.
_SLACK: Final = 2.0


class Client(NamedTuple):
    program: str
    verb: str  # "exec" and "run" run a command. The others are about containers or images.
    # The words before the verb, with which the same engine can be asked. Empty if it cannot be.
    engine: Sequence[str] = ()
    compose: Sequence[str] = ()  # the same for Compose, whose `target` is a service
    target: str = ""  # a container, a service or a pod
    image: str = ""
    command: Sequence[str] = ()  # for a verb that stops containers, these are their names
    container: str = ""  # in a pod
    time_limit: float | None = None  # see `without_timeout`

    @property
    def runs_command(self) -> bool:
        return self.verb in ("exec", "run")

    @property
    def is_cluster(self) -> bool:
        return self.program in _CLUSTERS

    @property
    def name(self) -> str:
        """The command's program. An image's own command is known only by the image."""
        if self.program == "ssh":
            return Shape.of(self.command).program.partition(" ")[0] or "command"
        return self.command[0] if self.command else (self.image or self.target).partition("@")[0]

    def is_own_code(self, code: int | None) -> bool:
        """Whether the client exits with this where it has failed itself."""
        return code == (255 if self.program == "ssh" else 125 if self.verb == "run" else -1)

    @property
    def is_stop(self) -> bool:
        return self.verb in _STOPS

    def stops(self, other: Client) -> bool:
        """Whether it tells the engine to end the container of `other`."""
        if not self.is_stop or self.compose != other.compose:
            return False
        return other.target in self.command or bool(self.compose and self.verb == "down")

    def without_timeout(self) -> Client:
        """A provider puts timeout(1) before the command, since killing a client stops nothing."""
        if self.command and self.command[0].rpartition("/")[2] == "timeout":
            _, rest = _options(self.command[1:], lambda word: word in ("-k", "-s"))
            if len(rest) > 1 and (limit := _SECONDS.match(rest[0])):
                return self._replace(command=rest[1:], time_limit=float(limit[1]))
        return self


def parse(words: Sequence[str]) -> Client | None:
    """None for any other program."""
    program = words[0].rpartition("/")[2] if words else ""
    if program in SHELLS and len(words) == 3 and words[1] in ("-c", "-lc"):
        client = _in_script(words[2]) if _SCRIPT.match(words[2]) else None
        return client if words[1] == "-c" else _unasked(client)
    if program in _LAUNCHERS:
        return _unasked(parse(_options(words[1:], _LAUNCHERS[program].__contains__)[1]))
    if words and _ASSIGNMENT.match(words[0]):
        return _unasked(parse([*itertools.dropwhile(_ASSIGNMENT.match, words)]))
    if program == "timeout":
        outer = Client(program, "exec", command=words).without_timeout()
        client = None if outer.time_limit is None else parse(outer.command)
        return client and client._replace(time_limit=outer.time_limit)
    if program not in PROGRAMS:
        return None
    if program == "ssh":
        return _ssh(words)
    return (_cluster if program in _CLUSTERS else _engine)(program, words)


def _unasked(client: Client | None) -> Client | None:
    """It may have had another user or other variables, and so another engine, than we would."""
    return client and client._replace(engine=())


def _in_script(script: str) -> Client | None:
    """The shell of `shell=True` is a client too, if that is all that it runs."""
    if not (steps := Shape.of(script).steps):
        return None
    lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = [*lexer]
    except ValueError:  # a quote in a comment or a here-document
        return None
    is_simple = "\n" not in script or len(steps) == 1
    is_simple &= not any(word.strip("();|&") == "" for word in words if word)
    if is_simple:
        client = parse(words[words[0] == "exec" :])
        names = "".join((*client.engine, *client.compose, client.target)) if client else ""
        return _unasked(client) if set(names) & set("$`~") else client
    clients = [parse([step.program, *step.arguments]) for step in steps]
    return clients[0] if all(each and not each.runs_command for each in clients) else None


def _options(
    words: Sequence[str], takes_value: Callable[[str], object]
) -> tuple[dict[str, str], Sequence[str]]:
    """Those at the start, and the words after them."""
    options, at = {}, 0
    while at < len(words) and words[at].startswith("-"):
        name, has_value, value = words[at].partition("=")
        at += 1
        if name == "--":
            break
        if not has_value and takes_value(name) and at < len(words):
            value, at = words[at], at + 1
        options[name] = value
    return options, words[at:]


def _engine(program: str, words: Sequence[str]) -> Client:
    def split(rest: Sequence[str]) -> tuple[dict[str, str], Sequence[str]]:
        return _options(rest, lambda word: not _ENGINE_SWITCH.match(word))

    rest = split(words[1:])[1]
    engine: Sequence[str] = words[: len(words) - len(rest)]
    compose: Sequence[str] = ()
    if program.endswith("-compose"):
        engine, compose = [program.removesuffix("-compose")], engine
    elif rest and rest[0] in ("compose", "container"):
        is_compose, rest = rest[0] == "compose", split(rest[1:])[1]
        compose = words[: len(words) - len(rest)] if is_compose else ()
    client = Client(program, rest[0] if rest else "", tuple(engine), tuple(compose))
    if not client.runs_command:
        return client._replace(command=rest[1:])
    options, rest = split(rest[1:])
    if not rest or any(map(_DETACHED.match, options)):
        return client._replace(verb="start")
    command = [*filter(None, [options.get("--entrypoint")]), *rest[1:]]
    if client.verb == "exec" or compose:
        return client._replace(target=rest[0], command=command)
    return client._replace(target=options.get("--name", ""), image=rest[0], command=command)


def _cluster(program: str, words: Sequence[str]) -> Client:
    end = words.index("--") if "--" in words else len(words)
    options: dict[str, str] = {}
    names: list[str] = []
    rest = words[1:end]
    while rest:  # Options may stand anywhere.
        more, rest = _options(rest, lambda word: not _CLUSTER_SWITCH.match(word))
        options, names, rest = options | more, [*names, *rest[:1]], rest[1:]
    if len(names) != 2 or names[0] not in ("exec", "run") or not words[end + 1 :]:
        return Client(program, "other")
    container = options.pop("-c", "") or options.pop("--container", "")
    passed_on = (
        f"{name}={value}" if value else name
        for name, value in options.items()
        if value or name.startswith(("-n", "--insecure"))
    )
    engine = (words[0], *passed_on) if program in ("kubectl", "oc") and names[0] == "exec" else ()
    return Client(program, "exec", engine, (), names[1], "", words[end + 1 :], container)


def _ssh(words: Sequence[str]) -> Client | None:
    rest = _options(words[1:], _SSH_WITH_VALUE.match)[1]
    script = " ".join(_options(rest[1:], _SSH_WITH_VALUE.match)[1])
    return Client("ssh", "exec", target=rest[0], command=("sh", "-c", script)) if script else None


class Finding(NamedTuple):
    is_gone: bool = False
    is_oom: bool = False
    memory_limit: int | None = None

    def added_to(self, exit: ProcessExit) -> ProcessExit:
        limit = limits.named(limits.MEMORY, self.memory_limit) * (exit.code == KILLED)
        return exit._replace(
            container_gone=self.is_gone, oom_suspected=self.is_oom, limit=limit * self.is_oom
        )


Events = Sequence[Mapping[str, Any]]


def events_of(container: str, events: Events) -> Events:
    """By its name or its id. An engine's filter for `box-1` also lets those of `box-10` through."""
    return [event for event in events if _told(event)[1].get("name") == container] or [
        event
        for event in events
        if (event.get("Actor") or {}).get("ID", container).startswith(container)
    ]


def of_container(
    inspected: Mapping[str, Any] | None, events: Events, began: float, code: int | None
) -> Finding:
    """From Docker's `inspect`, which is None for no such container, and its recent events.

    `State.OOMKilled` stays true for every later command, so the events tell whose kill it was.
    They place the command too, since the engine's clock need not be ours.
    """
    state = {"Running": False} if inspected is None else inspected.get("State") or {}
    times: dict[str, float] = {}  # of the latest of each kind
    starts: dict[object, float] = {}  # of the container, and of each `exec` that may be this one
    for event in (each for each in events if "timeNano" in each and "Action" in each):
        action, about = _told(event)
        times[action] = event["timeNano"] / 1e9
        if action.startswith(("exec_start", "start")):
            starts[about.get("execID")] = times[action]
        elif action == "exec_die" and about.get("exitCode") != str(KILLED):
            starts.pop(about.get("execID", ""), None)
    since = max(starts.values(), default=began)
    if code != KILLED:  # It was refused, so only a kill that ended the container counts.
        since = times.get("die", began) - _SLACK
    if is_gone := state.get("Running") is False:
        since = max(since, times.get("kill", since))
    is_oom = times.get("oom", 0) >= since if times else state.get("OOMKilled") is True
    memory = ((inspected or {}).get("HostConfig") or {}).get("Memory")
    return Finding(is_gone, is_oom, memory or None)


def has_late_oom(seen: Events, later: Events) -> bool:
    """Whether an OOM kill has come since the events `seen`, and no other command died of it."""
    last = max(event.get("timeNano", 0) for event in seen)
    new = [_told(event) for event in later if event.get("timeNano", 0) > last]
    # This command is the last that had started, and its own end may be late as well.
    own = [about.get("execID") for action, about in map(_told, seen) if "exec_start" in action][-1:]
    ends = [about for action, about in new if action == "exec_die"]
    others = sum(end.get("exitCode") == str(KILLED) for end in ends if end.get("execID") not in own)
    return sum(action == "oom" for action, _ in new) > others


def _told(event: Mapping[str, Any]) -> tuple[str, Mapping[str, str]]:
    return str(event.get("Action")), (event.get("Actor") or {}).get("Attributes") or {}


def of_pod(pod: Mapping[str, Any] | None, container: str, began: float) -> Finding:
    """Kubernetes tells only of a kill that took a whole container, as from 1.28 on each does."""
    if pod is None:
        return Finding(is_gone=True)
    statuses = (pod.get("status") or {}).get("containerStatuses") or ()
    for status in (each for each in statuses if container in ("", each.get("name"))):
        for key in ("state", "lastState"):
            if end := (status.get(key) or {}).get("terminated"):
                time = datetime.fromisoformat(
                    (end.get("finishedAt") or "1970-01-02")[:19] + "+00:00"
                )
                if key == "state" or time.timestamp() >= began - _SLACK:
                    return Finding(True, end.get("reason") == "OOMKilled")
    return Finding()
