import contextlib

import docker
from rollouts import IMAGE, LONG, MEMORY, STEPS, image_of

import otel_sandbox as sandbox

client = docker.from_env(timeout=LONG)
options = {"init": True, "network_mode": "none", "mem_limit": MEMORY}
for name, steps in STEPS.items():
    with contextlib.suppress(docker.errors.APIError), sandbox.rollout(name):
        container = client.containers.create(image_of(name), "sleep 3600", **options)
        container.start()
        for script, limit in steps:  # It has no timeout of its own.
            words = ["timeout", str(limit)] * (limit != LONG) + ["bash", "-c", script]
            with contextlib.suppress(docker.errors.APIError):
                container.exec_run(words)
        if name == "mends":
            with sandbox.rollout("streams"):
                words = ["sh", "-c", "echo out; echo err >&2; exit 3"]
                pieces = container.exec_run(words, stream=True, demux=True).output
                assert {*pieces} == {(b"out\n", None), (None, b"err\n")}
        container.remove(force=True)

with contextlib.suppress(docker.errors.ContainerError), sandbox.rollout("runs"):
    client.containers.run(IMAGE, STEPS["oom"][0][0], **options)
