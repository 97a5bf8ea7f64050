"""Creates a private cgroup in each hierarchy, so that containers leave no cgroups behind on the host."""

import os
import secrets
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.wait import wait_until


@contextmanager
def create_cgroups():
    """Create the cgroups, yield a function that moves the calling process into them, and remove them on exit."""
    name = f"podwright-kind-{secrets.token_hex(4)}"
    directories = [parent / name for parent in _iter_current_cgroups()]

    def enter_cgroups():
        for directory in directories:
            (directory / "cgroup.procs").write_text("0")

    with ExitStack() as cleanup:
        for directory in directories:
            directory.mkdir()
            cleanup.callback(_remove_cgroup_tree, directory)
            # In cgroup v1, a cpuset accepts no process until both settings have a value.
            for setting in ("cpuset.cpus", "cpuset.mems") if (directory / "cpuset.memory_migrate").exists() else ():
                (directory / setting).write_text((directory.parent / setting).read_text())
        cleanup.callback(_resume_frozen_cgroups, directories)
        yield enter_cgroups


def list_hierarchies():
    """Return the mount point, filesystem type and mount options of each cgroup hierarchy."""
    mounts = (line.split()[1:4] for line in Path("/proc/self/mounts").read_text().splitlines())
    return [
        (mount_point, filesystem_type, options)
        for mount_point, filesystem_type, options in mounts
        if filesystem_type.startswith("cgroup")
    ]


def _iter_current_cgroups():
    memberships = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for mount_point, filesystem_type, options in list_hierarchies():
        for controllers, cgroup_path in memberships:
            if controllers.split(",")[0] in (options.split(",") if filesystem_type == "cgroup" else [""]):
                yield Path(mount_point + cgroup_path)


def _resume_frozen_cgroups(roots):
    """Thaw a node that an interrupted test left frozen. In cgroup v1, SIGKILL does not end a frozen process."""
    for root in roots:
        for directory, _, file_names in os.walk(root):
            if "freezer.state" in file_names:
                (Path(directory) / "freezer.state").write_text("THAWED")


def _remove_cgroup_tree(root):
    directories = [Path(directory) for directory, _, _ in os.walk(root, topdown=False)]
    # The processes of a PID namespace exit asynchronously after its init process is killed.
    wait_until(lambda: not any((directory / "cgroup.procs").read_text() for directory in directories), 60)
    for directory in directories:
        directory.rmdir()
