"""Locates or downloads the binaries that the sandbox runs."""

import asyncio
import fcntl
import os
import platform
import sys
from pathlib import Path

from webhook.errors import PodwrightError

DEFAULT_VERSION = "1.34"
CONTROL_PLANE_BINARIES = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager")
_SUPPORTED_PLATFORMS = {("Linux", "x86_64"), ("Linux", "aarch64"), ("Darwin", "arm64")}
_MISSING_BINARIES_HINT = (
    "Set KUBEBUILDER_ASSETS to a directory that contains them, or run the webhook without a cluster: "
    "podwright serve --state"
)


def ensure_control_plane(version: str | None = None) -> Path:
    """Return the directory of the control plane binaries for the minor `version`, downloading them if necessary.

    KUBEBUILDER_ASSETS takes precedence over `version`. Raise PodwrightError if the binaries are unavailable.
    """
    if assets_directory := os.environ.get("KUBEBUILDER_ASSETS"):
        if missing := [name for name in CONTROL_PLANE_BINARIES if not (Path(assets_directory) / name).is_file()]:
            raise PodwrightError(f"KUBEBUILDER_ASSETS is {assets_directory}, which is missing {', '.join(missing)}")
        return Path(assets_directory).resolve()
    version = version or DEFAULT_VERSION
    if (platform.system(), platform.machine()) not in _SUPPORTED_PLATFORMS:
        platform_name = f"{platform.system()} on {platform.machine()}"
        raise PodwrightError(
            f"there are no Kubernetes control plane binaries for {platform_name}. {_MISSING_BINARIES_HINT}"
        )
    try:
        return ensure_conda_environment(
            f"kubernetes-{version}", f"kubernetes-server {version}.*", f"kubernetes-client {version}.*", "etcd"
        )
    except PodwrightError as error:
        raise PodwrightError(f"{error}. {_MISSING_BINARIES_HINT}") from None


def ensure_conda_environment(name: str, *packages: str) -> Path:
    """Return the `bin` directory of the cached conda environment `name`, installing `packages` on first use."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "podwright"
    prefix = cache_directory / name
    completion_marker = prefix / ".complete"
    if not completion_marker.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        with (cache_directory / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not completion_marker.exists():
                print(f"Fetching {', '.join(packages)} from conda-forge into {prefix}", file=sys.stderr)
                asyncio.run(_install_packages(packages, prefix))
                completion_marker.touch()
    return prefix / "bin"


async def _install_packages(packages: tuple[str, ...], prefix: Path) -> None:
    try:
        import rattler
    except ImportError:
        raise PodwrightError("fetching binaries needs the extra `sandbox`: pip install '.[sandbox]'") from None
    try:
        records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, target_prefix=prefix, show_progress=True)
    except Exception as error:  # rattler's exceptions have no common base class.
        raise PodwrightError(f"cannot fetch {packages[0]} from conda-forge: {str(error).strip()}") from None
