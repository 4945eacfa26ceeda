"""What each harness's agent does in its container. An image is never pulled."""

import json

IMAGE, MISSING_IMAGE, MEMORY = "box:1", "absent:1", "48m"
SHORT, LONG = 8, 300
# The container runs `sleep` under an init, and ends when that does.
STEPS = {
    "mends": [
        ("echo last words; kill -SEGV $$", LONG),
        ("echo waiting; read -t 200 <> <(:)", SHORT),
        ("echo fine", LONG),
    ],
    "oom": [
        ("dd if=/dev/zero of=/dev/null bs=200M count=1", LONG),
        ("kill -KILL $$", LONG),
        ("echo fine", LONG),
    ],
    "dies": [("killall sleep; read -t 200 <> <(:)", LONG), ("echo too late", LONG)],
    "missing": [("echo never", LONG)],
}


def image_of(rollout):
    return MISSING_IMAGE if rollout == "missing" else IMAGE


def compose_file(rollout, service, **more):
    settings = {"image": image_of(rollout), "pull_policy": "never", "network_mode": "none"}
    settings |= {"init": True, "command": "sleep 3600", "mem_limit": MEMORY}
    return json.dumps({"services": {service: settings | more}})
