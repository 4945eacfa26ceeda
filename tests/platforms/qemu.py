"""Boots Debian's kernel in a qemu guest, which has cgroups of its own and no way out.

The guest's root is this machine's, read-only. It needs `qemu-system-x86` and `cpio`, and takes the
kernel and busybox with `apt-get download`.
"""

import compileall
import re
import shlex
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from tests.peers.cache import cached, run_build_step
from tests.support.sandbox import ROOT

KERNEL_FLAG = "otel_sandbox_guest"
_MODULES = (
    "virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci "
    "netfs fscache 9pnet 9pnet_virtio 9p failover net_failover virtio_net overlay"
)
# Not `chroot`: a process that joins a container's mount namespace would find the old root there.
_INIT = """#!/busybox sh
for module in {modules}; do /busybox insmod /$module.ko; done
/busybox mkdir -p /root
/busybox mount -t 9p -o trans=virtio,ro,cache=loose,msize=262144 root /root
/busybox mount -t proc none /root/proc
/busybox mount -t sysfs none /root/sys
/busybox mount -t cgroup2 none /root/sys/fs/cgroup
/busybox mount -t devtmpfs none /root/dev
/busybox mount -t tmpfs none /root/run
/busybox mount -t tmpfs none /root/var/tmp
/busybox cp /busybox /root/run
/busybox ln -s /proc/self/fd /root/dev/fd
/busybox ip link set lo up
echo "+memory +pids" > /root/sys/fs/cgroup/cgroup.subtree_control
export TMPDIR=/var/tmp PATH=/usr/bin:/bin
exec /busybox switch_root /root /bin/sh -c {script}
"""


def unpack(folder: Path, packages: Sequence[str], options: Sequence[str] = ()) -> None:
    """Debian's packages, without installing them. `options` are apt's."""
    run_build_step("the guest", ["apt-get", *options, "download", *packages], cwd=folder)
    for package in folder.glob("*.deb"):
        run_build_step("the guest", ["dpkg", "-x", package, folder])
        package.unlink()


def _kernel_and_busybox() -> Path:
    depends = run_build_step("the guest", ["apt-cache", "depends", "linux-image-amd64"])
    packages = [re.findall(r"Depends: (\S+)", depends)[0], "busybox-static"]
    return cached("guest", map(str.encode, packages), lambda folder: unpack(folder, packages))


def busybox() -> Path:
    return next(_kernel_and_busybox().glob("**/bin/busybox"))


def compile_python() -> None:
    """For a guest that runs Python. It could not keep the result."""
    for code in (ROOT / "otel_sandbox", sysconfig.get_path("purelib")):
        compileall.compile_dir(code, quiet=2, workers=0)


def command(folder: Path, script: str, nic: str = "none") -> list[str]:
    """Of a guest that runs `script`, which has `/run/busybox`. Its console is qemu's stdout."""
    packages, files = _kernel_and_busybox(), folder / "initramfs.d"
    files.mkdir()
    shutil.copy(busybox(), files)
    for module in _MODULES.split():
        for path in packages.glob(f"**/{module}.ko*"):  # None, if it is built in.
            shutil.copy(path, files / f"{module}.ko")
    whole = shlex.quote(f"{script}\n/run/busybox poweroff -f")
    (files / "init").write_text(_INIT.format(modules=_MODULES, script=whole))
    (files / "init").chmod(0o755)
    run_build_step("the guest", ["sh", "-c", "ls | cpio -o -H newc > ../initramfs"], cwd=files)
    return [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-m", "1536", "-nic", nic),
        *("-display", "none", "-monitor", "none", "-serial", "stdio", "-no-reboot"),
        *("-kernel", str(next(packages.glob("boot/vmlinuz-*")))),
        *("-initrd", str(folder / "initramfs")),
        *("-append", f"console=ttyS0 loglevel=1 panic=-1 mitigations=off {KERNEL_FLAG}"),
        *("-virtfs", "local,path=/,mount_tag=root,readonly=on,security_model=none,multidevs=remap"),
    ]
