"""Runs Podman and kind in private namespaces and cgroups. Requires root.

The network namespace has no external route, the host's kernel settings are read-only, and every mount, cgroup and
process ends with the runner. Podman has no daemon, so the suite runs in the same namespaces.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.e2e.runner import cgroups, run_checked

_UNSHARE_FLAGS = ("--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--kill-child", "--mount-proc")
_CONTAINERS_CONFIG = """\
[containers]
log_driver = "k8s-file"
# The address of Podman's first bridge. Otherwise the nodes get public name servers.
dns_servers = ["10.89.0.1"]
# Podman's defaults exceed common hard limits, and raising those requires CAP_SYS_RESOURCE.
default_ulimits = ["nofile=16384:16384", "nproc=32768:32768"]

[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"

[network]
network_backend = "netavark"
network_config_dir = "/run/containers/networks"
"""
_STORAGE_CONFIG_TEMPLATE = """\
[storage]
driver = "overlay"
graphroot = "/var/lib/containers/storage"
runroot = "/run/containers/storage"

[storage.options]
additionalimagestores = ["{image_store}"]
"""


def run_in_namespaces(*command):
    """Return the exit status of `command` in new namespaces and cgroups. It must first call `configure_namespaces`."""
    with cgroups.create_cgroups() as enter_cgroups:
        # tini is PID 1, to reap the orphaned children of Podman.
        unshare_command = ["unshare", *_UNSHARE_FLAGS, "tini", "--", *map(str, command)]
        return subprocess.run(unshare_command, preexec_fn=enter_cgroups).returncode


def configure_namespaces(run_directory, image_store):
    """Replace the host's state with private directories in `run_directory`, and configure Podman to use them.

    Podman reads images from `image_store`, and does not write to it.
    """
    if os.getppid() != 1 or Path("/proc/1/comm").read_text() != "tini\n":
        sys.exit("configure_namespaces must run in the namespaces of run_in_namespaces")
    hierarchies = cgroups.list_hierarchies()
    run_checked("umount", "--recursive", "/sys")
    run_checked("mount", "-t", "sysfs", "sysfs", "/sys")
    run_checked("mount", "-t", "tmpfs", "tmpfs", "/sys/fs/cgroup")
    # In a new cgroup namespace, the root of a new mount is the process's own cgroup.
    for mount_point, filesystem_type, options in hierarchies:
        run_checked("mount", "--mkdir", "-t", filesystem_type, "-o", options, filesystem_type, mount_point)
    for path in ("/proc/sys", "/proc/sys/net"):
        run_checked("mount", "--bind", path, path)
    for path in ("/sys", "/proc/sys"):
        run_checked("mount", "-o", "remount,bind,ro", path)
    for path in ("/run", "/dev/shm"):
        run_checked("mount", "-t", "tmpfs", "tmpfs", path)
    for path in ("/var/lib", "/var/log"):
        run_checked("mount", "--bind", tempfile.mkdtemp(dir=run_directory), path)
    if not Path("/lib/modules").exists():  # kind mounts it into every node.
        (run_directory / "lib/modules").mkdir(parents=True)
        run_checked("mount", "-t", "overlay", "-o", f"lowerdir={run_directory}/lib:/lib", "overlay", "/lib")
    run_checked("ip", "link", "set", "lo", "up")
    for variable, content in (
        ("CONTAINERS_CONF", _CONTAINERS_CONFIG),
        ("CONTAINERS_STORAGE_CONF", _STORAGE_CONFIG_TEMPLATE.format(image_store=image_store)),
    ):
        (path := run_directory / variable.lower()).write_text(content)
        os.environ[variable] = str(path)
