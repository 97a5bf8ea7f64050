"""The image source `packages`: builds every image from Debian's and conda-forge's packages, and pulls nothing."""

import hashlib
import os
import shutil
import ssl
import tempfile
from pathlib import Path

from tests.e2e.runner import BUSYBOX_IMAGE, capture_output
from tests.e2e.runner.images import ARCHIVE_NAMES, NodeImage, prepare_build_contexts
from webhook.documents.serializer import dump_yaml
from webhook.sandbox.binaries import DEFAULT_VERSION, ensure_conda_environment

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "podwright" / "kind-images"
IMAGE_STORE = CACHE_DIRECTORY / "storage"
_BASE_IMAGE = "localhost/debian-python:test"
_NODE_IMAGE = "localhost/kind-node:test"
_PAUSE_IMAGE = "localhost/pause:test"
_COMPONENT_REPOSITORY = "localhost/kubernetes"
_KUBERNETES_COMPONENTS = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy")
_ETCD_VERSION = "3.4.16"
_NODE_SOURCE_DIRECTORY = Path(__file__).parent / "node"
_CA_FILE = "/etc/ssl/certs/ca-certificates.crt"
# buildah creates mounts, and a cache in /var/lib. A private mount namespace hides them from the host.
_BUILDAH_COMMAND = (
    *("unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /var/lib && exec "$@"', "sh"),
    *("buildah", f"--root={IMAGE_STORE}", f"--runroot={CACHE_DIRECTORY}/run", "--storage-driver=overlay"),
)
_CNI_FLAG = f"--cni-config-dir={CACHE_DIRECTORY}/cni"
# Lowering an OOM score requires CAP_SYS_RESOURCE, which the nodes may not have.
_KUBEADM_PATCHES = (
    {
        "kind": "ClusterConfiguration",
        "imageRepository": _COMPONENT_REPOSITORY,
        "etcd": {"local": {"imageTag": _ETCD_VERSION}},
    },
    {
        "kind": "InitConfiguration",
        "skipPhases": ["preflight", "addon/coredns"],
        "patches": {"directory": "/kind/patches"},
    },
    {
        "kind": "KubeletConfiguration",
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": "/",
        "oomScoreAdj": 0,
        "protectKernelDefaults": True,
    },
    {"kind": "KubeProxyConfiguration", "oomScoreAdj": 0},
)


def prepare_images(engine, run_directory):
    """Write the archives of `ARCHIVE_NAMES` to `run_directory`, and return the `NodeImage`.

    The images and their layers are cached in `IMAGE_STORE`, where Podman reads the node image.
    """
    conda_packages = [f"kubernetes-{part} {DEFAULT_VERSION}.*" for part in ("server", "node", "client")]
    bin_directory = ensure_conda_environment(f"kind-node-{DEFAULT_VERSION}", *conda_packages, f"etcd =={_ETCD_VERSION}")
    if _BASE_IMAGE not in _list_images():
        _build_base_image()
    _ensure_node_image(bin_directory)
    for image, context in prepare_build_contexts(run_directory).items():
        # The tag keeps the build stage, and so the layer with the dependencies, from being pruned.
        _build_image(f"{image}-build", context, "--target=build")
        _build_image(image, context)
    for image, name in ARCHIVE_NAMES.items():
        _export_image(image, run_directory / name)
    _run_buildah("rmi", "--prune")
    if engine == "docker":
        _run_buildah("push", _NODE_IMAGE, f"docker-daemon:{_NODE_IMAGE}")
    cluster_config = {
        "networking": {"disableDefaultCNI": True},
        "kubeadmConfigPatches": [dump_yaml([patch]) for patch in _KUBEADM_PATCHES],
    }
    return NodeImage(_NODE_IMAGE, str(bin_directory / "kubectl"), _PAUSE_IMAGE, cluster_config)


def _build_base_image():
    print(f"Building {_BASE_IMAGE} with debootstrap", flush=True)
    with tempfile.TemporaryDirectory() as root:
        Path(root).chmod(0o755)
        include_flag = "--include=python3,python3-venv,ca-certificates"
        capture_output("unshare", "--mount", "debootstrap", "--variant=minbase", include_flag, "bookworm", root)
        for unused_path in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale"):
            shutil.rmtree(Path(root) / unused_path)
        # The build needs the host's CA bundle to reach PyPI through a proxy.
        shutil.copy(ssl.get_default_verify_paths().cafile, root + _CA_FILE)
        variables = ("PATH=/usr/sbin:/usr/bin", f"SSL_CERT_FILE={_CA_FILE}", f"PIP_CERT={_CA_FILE}")
        container = _run_buildah("from", _CNI_FLAG, "scratch")
        _run_buildah("add", container, root, "/")
        _run_buildah("config", *(f"--env={variable}" for variable in variables), container)
        _run_buildah("commit", "--quiet", "--rm", container, _BASE_IMAGE)


def _ensure_node_image(bin_directory):
    """Build the node image and busybox, unless they were built from the same files and Kubernetes version."""
    version = capture_output(bin_directory / "kubeadm", "version", "--output=short")
    sources = [Path(__file__), *sorted(path for path in _NODE_SOURCE_DIRECTORY.rglob("*") if path.is_file())]
    digest = hashlib.sha256(version.encode() + b"".join(path.read_bytes() for path in sources)).hexdigest()
    digest_file = CACHE_DIRECTORY / "node-image.sha256"
    if digest_file.exists() and digest_file.read_text() == digest:
        return
    digest_file.unlink(missing_ok=True)
    component_tags = dict.fromkeys(_KUBERNETES_COMPONENTS, version) | {"etcd": _ETCD_VERSION}
    with tempfile.TemporaryDirectory() as directory:
        context = shutil.copytree(_NODE_SOURCE_DIRECTORY, Path(directory) / "context")
        (context / "archives").mkdir()
        (context / "programs").mkdir()
        for program in (*component_tags, "kubeadm", "kubectl", "kubelet"):
            shutil.copy(bin_directory / program, context / "programs")
        _build_image(BUSYBOX_IMAGE, context, "--target=shell")
        _build_image(_PAUSE_IMAGE, context, "--target=pause")
        _export_image(_PAUSE_IMAGE, context / "archives/pause.tar")
        for program, tag in component_tags.items():
            image = f"{_COMPONENT_REPOSITORY}/{program}:{tag}"
            _build_image(image, context, "--target=component", f"--build-arg=PROGRAM={program}")
            _export_image(image, context / f"archives/{program}.tar")
        _build_image(_NODE_IMAGE, context, "--target=node")
    digest_file.write_text(digest)


def _build_image(image, context, *flags):
    print(f"Building {image}", flush=True)
    common_flags = (
        _CNI_FLAG,
        "--isolation=chroot",
        "--layers",
        "--pull-never",
        f"--build-arg=BASE_IMAGE={_BASE_IMAGE}",
    )
    _run_buildah("build", "--quiet", *common_flags, *flags, f"--tag={image}", context)


def _export_image(image, archive):
    _run_buildah("push", "--quiet", image, f"docker-archive:{archive}:{image}")


def _list_images():
    return _run_buildah("images", "--format={{.Name}}:{{.Tag}}").split()


def _run_buildah(*arguments):
    return capture_output(*_BUILDAH_COMMAND, *arguments)
