"""Which part of `.ci/run` each test belongs to. `pytest -m '' --part=NAME` runs one part.

A group holds the tests of peers that take long to build or to run. `.ci/run` leaves it out while
its files are as they were when it last passed. To add a group, add it to `GROUPS`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Group:
    name: str
    # The starts of pytest's ids. The group takes those tests there that are marked peer or soak.
    tests: Sequence[str]
    # What they test and use, as git's path patterns. The tests' own files count without a mention.
    files: Sequence[str]
    # Debian's packages that only this group needs, by a program that each one has.
    programs: Sequence[tuple[str, str]] = ()
    # A module to run in place of pytest.
    module: str | None = None

    @property
    def all_files(self) -> list[str]:
        return [*(test.partition("::")[0] for test in self.tests), *self.files]


def _package(*paths: str) -> list[str]:
    return [f"otel_sandbox/{path}" for path in paths]


def _integrations(*names: str) -> list[str]:
    return _package("_integrations/__init__.py", *(f"_integrations/for_{n}.py" for n in names))


def _peers(*names: str) -> list[str]:
    return [f"tests/peers/{name}" for name in names]


_SENDING = [*_package("_otlp", "_schema.py"), *_peers("server.py"), "tests/support"]
_COLLECTOR = [
    *_SENDING,
    *_peers("collector.py", "go_programs.py", "go/collector", "records.py"),
    "collector-config/*.yaml",
]
_QEMU = [("qemu-system-x86_64", "qemu-system-x86"), ("cpio", "cpio")]
_MORE_HARNESSES = ("harbor", "verifiers", "e2b")

GROUPS = [
    Group(
        "collector",
        tests=[
            "tests/dropin/test_frameworks.py::test_the_collector_shows",
            "tests/dropin/test_instrumentor.py::test_under_run_lines_from_before_the_choice_of_grpc",
            "tests/otlp/test_real_collector.py",
            "tests/pipelines/test_chaos.py",
            "tests/pipelines/test_local.py",
            "tests/pipelines/test_view.py",
        ],
        files=[
            *_COLLECTOR,
            *_package("_journal", "_cli/replay.py", "host/_intake"),
            "tests/otlp/journals.py",
            "tests/pipelines/chaos",
            "tests/pipelines/workloads.py",
        ],
    ),
    Group(
        "backends",
        tests=[
            "tests/peers/test_collector_configs.py",
            "tests/peers/test_metrics.py",
            "tests/pipelines/test_fleet.py",
        ],
        files=[
            *_COLLECTOR,
            *_peers("go", "jaeger.*", "victorialogs.py", "prometheus.py"),
            *_peers("alerts_test.yaml", "queries.py", "samples.py"),
            "docs/backends.md",  # Its queries are run.
            "tests/pipelines/workloads.py",
        ],
    ),
    Group(
        "phoenix",
        tests=["tests/peers/test_phoenix.py", "tests/pipelines/test_phoenix.py"],
        files=[
            *_SENDING,
            *_package("_diagnosis/spans.py", "_diagnosis/panes.py"),
            *_peers("phoenix.py", "namespace.py", "queries.py", "samples.py"),
            "tests/pipelines/phoenix_page.py",
            "tests/pipelines/workloads.py",
        ],
    ),
    Group(
        "mlflow",
        tests=["tests/pipelines/test_mlflow.py"],
        files=[
            *_SENDING,
            *_package("_diagnosis/panes.py"),
            *_peers("mlflow.py", "namespace.py", "queries.py"),
            "tests/pipelines/workloads.py",
        ],
    ),
    Group(
        "more-harnesses",
        tests=[f"tests/harnesses/test_{name}.py" for name in _MORE_HARNESSES],
        files=[
            *_integrations(*_MORE_HARNESSES),
            *_package("integration.py", "_worker/integrations/harness.py"),
            *_package("_worker/integrations/declared.py"),
            *(f"tests/harnesses/programs/on_{name}.py" for name in _MORE_HARNESSES),
        ],
        programs=[("tmux", "tmux")],
    ),
    Group(
        "frameworks",
        tests=["tests/frameworks"],
        files=[
            *_package("_worker/adopted", "_worker/sdk"),
            *_integrations("openhands", "openinference"),
            "tests/harnesses/driver.py",
        ],
        programs=[("tmux", "tmux")],
    ),
    Group("benchmarks", tests=["tests/pipelines/test_benchmarks.py"], files=["benchmarks/*.py"]),
    Group(
        "guest",
        tests=[],
        files=[
            *_package("_process/cgroup.py", "_process/limits.py"),
            *_package("_diagnosis/limits.py", "_relay/workers/limits.py"),
            *_package("_worker/transport/launch.py"),
            "tests/platforms/guest.py",
            "tests/platforms/in_guest.py",
            "tests/platforms/qemu.py",
        ],
        programs=_QEMU,
        module="tests.platforms.guest",
    ),
    Group(
        "docker",
        tests=[],
        files=[
            *_package("_diagnosis/clients.py", "_diagnosis/reasons.py", "_diagnosis/verdicts.py"),
            *_package("_worker/children/engines.py"),
            *_package("_worker/integrations/harness.py", "*/for_inspect*"),
            *_integrations("docker", "harbor", "minisweagent"),
            "docs/deploy.md",  # Its Dockerfile is built.
            "tests/containers",
            "tests/platforms/qemu.py",
        ],
        programs=[*_QEMU, ("ps", "procps")],
        module="tests.containers.engine",
    ),
]
PARTS = ["tests", "soak", "peers", *(group.name for group in GROUPS)]


def part_of(test_id: str, marks: Collection[str]) -> str:
    """Every test has one answer, so a test that no group names is run every time."""
    if "peer" not in marks and "soak" not in marks:
        return "tests"
    for group in GROUPS:
        if test_id.startswith(tuple(group.tests)):
            return group.name
    return "peers" if "peer" in marks else "soak"
