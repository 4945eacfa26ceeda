import shlex

import pytest

from otel_sandbox._diagnosis import clients
from otel_sandbox._diagnosis.clients import Finding, parse
from tests.support.docker_events import events


@pytest.mark.parametrize(
    ("line", "target", "name", "engine"),
    [
        ("docker exec -it -w /a -eA=1 --user=me box make -j", "box", "make", "docker"),
        ("/bin/docker -H tcp://h container exec box ls", "box", "ls", "/bin/docker -H tcp://h"),
        (
            "docker --tls compose -p p -f c.yaml exec -T web bash -c x",
            "web",
            "bash",
            "docker --tls",
        ),
        ("docker-compose -f c.yaml run --rm --no-deps web pytest", "web", "pytest", "docker"),
        ("podman run --rm -p 1:2 --name n --pull never img sh", "n", "sh", "podman"),
        ("docker run --entrypoint python img -V", "", "python", "docker"),
        ("docker run -v a:b --init img:1", "", "img:1", "docker"),
        ("timeout -k 5 30 docker exec box ls", "box", "ls", "docker"),
        ("sh -c 'timeout 30 /bin/docker exec box ls'", "box", "ls", "/bin/docker"),
        ("env -u A DOCKER_HOST=b nice -n 5 docker exec box ls", "box", "ls", ""),
        ("sh -c 'DOCKER_HOST=b docker exec box ls'", "box", "ls", ""),
        ("bash -lc 'docker exec box ls'", "box", "ls", ""),
        ("sshpass -p word ssh host make", "host", "make", ""),
        ("sudo -u me docker exec box ls", "box", "ls", ""),
        ("/bin/sh -c 'docker exec box sh -c \"a; b\" 2>&1'", "box", "sh", "docker"),
        ("sh -c 'docker exec -w/d $BOX ls'", "$BOX", "ls", ""),
        ("kubectl -n ns exec -it pod -c main -- ls -l", "pod", "ls", "kubectl -n=ns"),
        ("ssh -p 22 -tt -oA=b me@host -i key 'cd /a && make'", "me@host", "make", ""),
    ],
)
def test_a_client_and_its_command(line, target, name, engine):
    client = parse(shlex.split(line))
    assert client.runs_command
    assert (client.target, client.name, " ".join(client.engine)) == (target, name, engine)


@pytest.mark.parametrize(
    "line",
    [
        *("docker", "docker exec", "docker run -itd img sleep 9", "docker exec --detach box ls"),
        *("docker compose -p run up", "docker cp a box:b", "kubectl get pods", "docker -H"),
        "sh -c '(timeout 60 docker stop box || docker rm -f box) >/dev/null 2>&1 &'",
    ],
)
def test_an_engines_own_command(line):
    assert not parse(shlex.split(line)).runs_command


@pytest.mark.parametrize(
    "line",
    [
        *("", "sudo", "ssh -N host", "echo docker exec a b", "timeout 3 make", "env A=1"),
        *("sh -c 'docker exec box cat a | make'", "sh -c 'echo docker exec a b'"),
        "sh -c 'make && docker ps'",
    ],
)
def test_no_client(line):
    assert parse(shlex.split(line)) is None


@pytest.mark.parametrize("began", [100, 9000], ids=["our clock is behind", "or ahead"])
@pytest.mark.parametrize(
    ("story", "code", "is_gone", "is_oom"),
    [
        ("exec_start:a oom exec_die:a:137", 137, False, True),
        ("exec_start:a exec_die:a:137 oom", 137, False, True),
        ("exec_start:a oom exec_start:poll exec_die:poll:0 exec_die:a:137", 137, False, True),
        ("exec_start:a oom exec_die:a:137 exec_start:b exec_die:b:137", 137, False, False),
        ("exec_start:a oom exec_die:a:137 exec_start:b", 137, False, False),
        ("start oom die", 137, True, True),
        ("start oom die", 1, True, True),
        ("start oom kill die", 1, True, False),
        ("exec_start:a oom exec_die:a:137 exec_start:b exec_die:b:0 die", 1, True, False),
        ("", 137, False, True),  # An engine without events has only its flag.
    ],
)
def test_whose_oom_kill_it_was(story, code, is_gone, is_oom, began):
    inspected = {"State": {"Running": not is_gone, "OOMKilled": True}}
    found = clients.of_container(inspected, events(story), began, code)
    assert found == Finding(is_gone, is_oom)


@pytest.mark.parametrize(
    ("since", "is_oom"),
    [
        ("", False),
        ("oom", True),
        ("oom die", True),
        ("exec_start:poll oom exec_die:poll:0", True),
        ("exec_start:c oom exec_die:c:137", False),
        ("exec_start:c exec_die:c:137 oom", False),
        ("oom exec_start:c oom exec_die:c:137", True),
    ],
)
def test_whose_late_oom_kill_it_was(since, is_oom):
    seen = "exec_start:a oom exec_die:a:137 exec_start:b exec_die:b:137"
    assert clients.has_late_oom(events(seen), events(f"{seen} {since}")) == is_oom


def test_a_commands_own_end_may_be_as_late_as_its_oom_kill():
    assert clients.has_late_oom(events("exec_start:a"), events("exec_start:a oom exec_die:a:137"))


def test_podmans_events_name_no_oom_kill_so_its_flag_counts():
    listed = [{"ID": "one", "Status": "died", "timeNano": 10**12}]
    assert clients.of_container({"State": {"OOMKilled": True}}, listed, 999, 137).is_oom


@pytest.mark.parametrize(("began", "expected"), [(50, Finding(True, True)), (70, Finding())])
def test_a_pod_whose_container_has_restarted(began, expected):
    end = {"terminated": {"reason": "OOMKilled", "finishedAt": "1970-01-01T00:01:00Z"}}
    pod = {"status": {"containerStatuses": [{"state": {"running": {}}, "lastState": end}]}}
    assert clients.of_pod(pod, "", began) == expected
