"""What both image sources, `registry` and `packages`, provide to the cluster."""

from dataclasses import dataclass, field

from tests.e2e.runner import BUSYBOX_IMAGE, IMAGE, PREVIOUS_COMMIT, PREVIOUS_IMAGE, run_checked
from tests.support.paths import REPOSITORY_ROOT

# The file name of each image's archive in the run directory.
ARCHIVE_NAMES = {IMAGE: "podwright.tar", PREVIOUS_IMAGE: "previous.tar", BUSYBOX_IMAGE: "busybox.tar"}
PREVIOUS_SOURCE_NAME = "previous"


@dataclass
class NodeImage:
    # If empty, kind uses its default.
    name: str
    kubectl: str
    placeholder_image: str
    # The top-level fields that the image needs in kind's cluster config.
    cluster_config: dict = field(default_factory=dict)


def prepare_build_contexts(run_directory):
    """Extract `PREVIOUS_COMMIT` into `run_directory`, and return the build context of each Podwright image."""
    source_directory, archive = run_directory / PREVIOUS_SOURCE_NAME, run_directory / "source.tar"
    source_directory.mkdir()
    run_checked("git", "-C", REPOSITORY_ROOT, "archive", f"--output={archive}", PREVIOUS_COMMIT)
    run_checked("tar", "-xf", archive, "-C", source_directory)
    return {IMAGE: REPOSITORY_ROOT, PREVIOUS_IMAGE: source_directory}
