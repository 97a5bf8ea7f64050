import ipaddress
from pathlib import Path

import click

from webhook import pki
from webhook.api.selectors import is_object_name
from webhook.errors import PodwrightError


def _validate_subject_alt_names(
    _context: click.Context, _parameter: click.Parameter, names: tuple[str, ...]
) -> tuple[str, ...]:
    for name in names:
        try:
            ipaddress.ip_address(name)
        except ValueError:
            if not is_object_name(name.lower().removeprefix("*.")):
                raise click.BadParameter(f"{name!r} is neither a DNS name nor an IP address") from None
    return names


@click.command("certs")
@click.argument("output_directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--san",
    "subject_alt_names",
    multiple=True,
    metavar="NAME",
    callback=_validate_subject_alt_names,
    help="A subject alternative name (DNS name or IP address) to add to localhost.",
)
@click.option("--force", is_flag=True, help="Overwrite existing files.")
def command(output_directory: Path, subject_alt_names: tuple[str, ...], force: bool) -> None:
    """Write ca.crt, tls.crt and tls.key for local use."""
    existing_files = [name for name in ("ca.crt", "tls.crt", "tls.key") if (output_directory / name).exists()]
    if existing_files and not force:
        raise PodwrightError(f"{output_directory / existing_files[0]} exists; use --force to overwrite the files")
    names = list(dict.fromkeys((*pki.LOOPBACK_NAMES, *subject_alt_names)))
    try:
        pki.write_certificate_files(output_directory, names)
    except OSError as error:
        raise PodwrightError(f"{error.filename}: {error.strerror}") from None
    click.echo(f"Wrote ca.crt, tls.crt and tls.key to {output_directory}, valid for a year for {', '.join(names)}.")
