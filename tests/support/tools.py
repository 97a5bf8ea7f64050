"""Third-party programs that tests need besides the control plane. Each is downloaded on first use."""

import shutil

from webhook.sandbox.binaries import ensure_conda_environment


def ensure_helm(major_version=4):
    return ensure_conda_environment(f"helm-{major_version}", f"kubernetes-helm {major_version}.*") / "helm"


def ensure_prometheus():
    return ensure_conda_environment("prometheus", "prometheus") / "prometheus"


def ensure_actionlint():
    return ensure_conda_environment("actionlint", "actionlint") / "actionlint"


def ensure_kind():
    """Return kind from the PATH if it is there, since a node image from a registry works only with its own release."""
    return shutil.which("kind") or ensure_conda_environment("kind", "kubernetes-kind") / "kind"
