"""Runs `in_guest.py` in a qemu guest, which has cgroups of its own and no network.

The guest's root is this machine's, read-only. It needs `qemu-system-x86` and `cpio`, and takes
Debian's kernel and busybox with `apt-get download`. Words on the command line go to pytest.
"""

import compileall
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.peers.cache import cached, run_build_step
from tests.support.sandbox import ROOT

KERNEL_FLAG = "otel_sandbox_guest"
_MODULES = (
    "virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci "
    "netfs fscache 9pnet 9pnet_virtio 9p"
)
_RESULT = "the tests ended with status "
_INIT = """#!/busybox sh
for module in {modules}; do /busybox insmod /$module.ko; done
/busybox mkdir -p /root
/busybox mount -t 9p -o trans=virtio,ro,cache=loose,msize=262144 root /root
/busybox mount -t proc none /root/proc
/busybox mount -t sysfs none /root/sys
/busybox mount -t cgroup2 none /root/sys/fs/cgroup
/busybox mount -t devtmpfs none /root/dev
/busybox mount -t tmpfs none /root/var/tmp
/busybox ln -s /proc/self/fd /root/dev/fd
/busybox ip link set lo up
echo "+memory +pids" > /root/sys/fs/cgroup/cgroup.subtree_control
export TMPDIR=/var/tmp PATH=/usr/bin:/bin
/busybox chroot /root /bin/sh -c {command}
echo "{result}$?"
/busybox poweroff -f
"""


def _unpacked_packages() -> Path:
    depends = run_build_step("the guest", ["apt-cache", "depends", "linux-image-amd64"])
    packages = [re.findall(r"Depends: (\S+)", depends)[0], "busybox-static"]

    def build(folder: Path) -> None:
        run_build_step("the guest", ["apt-get", "download", *packages], cwd=folder)
        for package in folder.glob("*.deb"):
            run_build_step("the guest", ["dpkg", "-x", package, folder])
            package.unlink()

    return cached("guest", map(str.encode, packages), build)


def _initramfs(packages: Path, folder: Path, words: list[str]) -> Path:
    files = folder / "files"
    files.mkdir()
    shutil.copy(next(packages.glob("**/bin/busybox")), files)
    for module in _MODULES.split():
        for path in packages.glob(f"**/{module}.ko*"):  # None, if it is built in.
            shutil.copy(path, files / f"{module}.ko")
    pytest = [sys.executable, "-m", "pytest", "-v", "--color=no", "-p", "no:cacheprovider"]
    tests = shlex.join([*pytest, "--timeout=900", "tests/platforms/in_guest.py", *words])
    command = shlex.quote(f"cd {shlex.quote(str(ROOT))} && uname -r && {tests}")
    (files / "init").write_text(_INIT.format(modules=_MODULES, command=command, result=_RESULT))
    (files / "init").chmod(0o755)
    run_build_step("the guest", ["sh", "-c", "ls | cpio -o -H newc > ../initramfs"], cwd=files)
    return folder / "initramfs"


def main() -> int:
    packages = _unpacked_packages()
    # The guest could not keep the result.
    for code in (ROOT / "otel_sandbox", sysconfig.get_path("purelib")):
        compileall.compile_dir(code, quiet=2, workers=0)
    with tempfile.TemporaryDirectory() as folder:
        argv = [
            *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-m", "1536", "-nic", "none"),
            *("-display", "none", "-monitor", "none", "-serial", "stdio", "-no-reboot"),
            *("-kernel", str(next(packages.glob("boot/vmlinuz-*")))),
            *("-initrd", str(_initramfs(packages, Path(folder), sys.argv[1:]))),
            *("-append", f"console=ttyS0 loglevel=1 panic=-1 {KERNEL_FLAG}"),
            "-virtfs",
            "local,path=/,mount_tag=root,readonly=on,security_model=none,multidevs=remap",
        ]
        has_passed = False
        with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as guest:
            for line in guest.stdout:
                text = line.decode(errors="replace").rstrip()
                print(text, flush=True)
                has_passed |= text == f"{_RESULT}0"
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
