"""Runs `on_engine.py` against a real Docker daemon in a qemu guest.

Words on the command line go to pytest. With `--keep`, the daemon stays up until Ctrl-C instead.
The harnesses run on this machine, and reach the daemon through a socket in the engine's folder. The
guest has that folder at the same path, so bind mounts work. It can reach no registry.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from tests.peers.cache import cached, run_build_step
from tests.platforms import qemu
from tests.support.sandbox import ROOT, until

VARIABLE = "GUEST_ENGINE"  # names the folder of an engine that is up
IMAGE = "box:1"
_SUITE = "trixie"  # Inspect refuses the Docker of any older Debian.
_PACKAGES = ("docker.io", "docker-cli", "docker-compose", "docker-buildx", "containerd", "tini")
_READY = "API listen on"
_SCRIPT = """
export PATH={programs}/usr/sbin:{programs}/usr/bin:$PATH
/run/busybox mount -t 9p -o trans=virtio,cache=mmap,msize=262144 shared {folder}
/run/busybox ip addr add 10.0.2.15/24 dev eth0
/run/busybox ip link set eth0 up
# The emulated clock is up to a second off. A file in the shared folder has the host's time.
echo > {folder}/now && date -s "$(date -r {folder}/now +@%s.%N)"
echo {{}} > /run/daemon.json
dockerd --config-file /run/daemon.json --data-root /var/tmp/docker \
    --tls=false -H tcp://10.0.2.15:2375 --iptables=false --ip6tables=false --bridge=none
"""


def _programs() -> Path:
    def build(folder: Path) -> None:
        targets = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
        mirror = run_build_step("Docker", targets).split()[0]
        with tempfile.TemporaryDirectory() as apt:
            keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
            sources = folder / "sources.list"
            sources.write_text(f"deb [signed-by={keys}] {mirror} {_SUITE} main\n")
            places = {"Etc::SourceList": sources, "Etc::SourceParts": apt}
            places |= {"State::Lists": apt, "Cache": apt}
            options = [f"-oDir::{name}={path}" for name, path in places.items()]
            run_build_step("Docker", ["apt-get", *options, "update"])
            qemu.unpack(folder, _PACKAGES, options)
        qemu.unpack(folder, ["runc"])  # This machine's release has the one that fits its libc.

    return cached("docker", map(str.encode, (_SUITE, *_PACKAGES)), build)


def environment(folder: Path) -> dict[str, str]:
    """For a client of the engine in `folder`, and of no other."""
    return {
        "DOCKER_HOST": f"unix://{folder}/docker.sock",
        "DOCKER_CONTEXT": "",
        "DOCKER_TLS_VERIFY": "",
        "DOCKER_CONFIG": f"{folder}/config",
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
    }


def docker(folder: Path, *words: object, input: bytes = b"") -> str:
    argv, env = [folder / "bin/docker", *map(str, words)], os.environ | environment(folder)
    done = subprocess.run(argv, env=env, input=input, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def _import_image(folder: Path) -> None:
    """Busybox, with this machine's bash and GNU's timeout."""
    root = folder / "image"
    for name in ("usr/bin", "etc", "root", "tmp", "work"):
        (root / name).mkdir(parents=True)
    (root / "bin").symlink_to("usr/bin")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\n")
    shutil.copy(qemu.busybox(), root / "bin")
    for program in map(shutil.which, ("bash", "timeout")):
        shutil.copy(program, root / "bin")
        for library in re.findall(r"\s/(\S+)", run_build_step("the image", ["ldd", program])):
            (root / library).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(f"/{library}", root / library)
    for name in run_build_step("the image", [qemu.busybox(), "--list"]).split():
        with contextlib.suppress(FileExistsError):
            (root / "bin" / name).symlink_to("busybox")
    archive = shutil.make_archive(str(root), "tar", root)
    docker(folder, "import", "--change", "WORKDIR /work", archive, IMAGE)


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)  # which is how a client ends a command's stdin


@contextlib.contextmanager
def _forwarded(path: Path, port: int) -> Iterator[None]:
    """A socket with a path can be reached from a network namespace, as a port cannot."""

    def serve(client: socket.socket, *_: object) -> None:
        with socket.create_connection(("127.0.0.1", port)) as daemon:
            threading.Thread(target=_copy, args=(client, daemon), daemon=True).start()
            _copy(daemon, client)

    socketserver.ThreadingUnixStreamServer.request_queue_size = 64
    with socketserver.ThreadingUnixStreamServer(str(path), serve) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@contextlib.contextmanager
def booted() -> Iterator[Path]:
    """Gives the engine's folder."""
    programs = _programs()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="engine-")))
        for name, target in (("bin", "bin"), ("config/cli-plugins", "libexec/docker/cli-plugins")):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(programs / "usr" / target)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        paths = {"programs": shlex.quote(str(programs)), "folder": shlex.quote(str(folder))}
        nic = f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:2375"
        argv = qemu.command(folder, _SCRIPT.format(**paths), nic)
        argv += ["-virtfs", f"local,path={folder},mount_tag=shared,security_model=none"]
        console = folder / "console"
        with console.open("wb") as log:
            guest = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        stack.enter_context(guest)
        stack.callback(guest.kill)

        def is_up() -> bool:
            said = console.read_text(errors="replace")
            assert guest.poll() is None, said
            return _READY in said

        until(is_up, "the daemon", timeout=900)
        stack.enter_context(_forwarded(folder / "docker.sock", port))
        _import_image(folder)
        yield folder


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the guest ends too
    with booted() as folder:
        pytest = [sys.executable, "-m", "pytest", "tests/containers/on_engine.py", "-m", ""]
        pytest += ["--durations=6", f"--basetemp={folder}/tests"]
        if "--keep" in sys.argv:
            print(f"{VARIABLE}={folder}", shlex.join(pytest), flush=True)
            signal.pause()
        env = os.environ | {VARIABLE: str(folder)}
        return subprocess.run([*pytest, *sys.argv[1:]], cwd=ROOT, env=env).returncode


if __name__ == "__main__":
    sys.exit(main())
