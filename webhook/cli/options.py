"""Options that several commands share."""

import re
from collections.abc import Callable
from typing import Any

import click

from webhook.api.features import NEWEST_MINOR_VERSION, OLDEST_MINOR_VERSION
from webhook.api.selectors import is_namespace_name

CommandCallback = Callable[..., Any]
OptionDecorator = Callable[[CommandCallback], CommandCallback]

# Makes the shell complete file names. The commands report an unreadable path themselves.
PATH_TYPE = click.Path(readable=False)


def validate_namespace_name(_context: click.Context, _parameter: click.Parameter, value: str | None) -> str | None:
    if value is not None and not is_namespace_name(value):
        raise click.BadParameter(f"{value!r} is not a namespace name")
    return value


def _parse_minor_version(_context: click.Context, _parameter: click.Parameter, value: str | None) -> int | None:
    if value is None:
        return None
    version_match = re.fullmatch(r"v?1\.([0-9]{2})(\.[0-9]+([-+].+)?)?", value)
    if not version_match or int(version_match[1]) < OLDEST_MINOR_VERSION:
        raise click.BadParameter(f"{value!r} is not a Kubernetes version of 1.{OLDEST_MINOR_VERSION} or later")
    return int(version_match[1])


add_kubernetes_version_option = click.option(
    "--kubernetes-version",
    "minor_version",
    metavar="VERSION",
    callback=_parse_minor_version,
    help=f"The Kubernetes version to assume without a cluster. Defaults to 1.{NEWEST_MINOR_VERSION}.",
)
add_config_option = click.option("--config", metavar="FILE", type=PATH_TYPE, help="A Podwright config file.")
add_webhook_namespace_option = click.option(
    "-n",
    "--namespace",
    default="podwright",
    callback=validate_namespace_name,
    help="The namespace that Podwright is installed in.",
)
add_install_namespace_option = click.option(
    "--install-namespace",
    default="podwright",
    metavar="NAME",
    callback=validate_namespace_name,
    help="The namespace that contains Podwright's ConfigMap.",
)
add_strict_option = click.option("--strict", is_flag=True, help="Exit with status 1 on warnings as well as errors.")


def add_namespace_option(help_text: str) -> OptionDecorator:
    return click.option("-n", "--namespace", metavar="NAME", callback=validate_namespace_name, help=help_text)


def add_output_option(*formats: str) -> OptionDecorator:
    """Return a decorator that adds `--output`, with `formats` as alternatives to the default `table`."""
    return click.option(
        "-o", "--output", type=click.Choice(("table", *formats)), default="table", help="The output format."
    )


def add_kubeconfig_options(command: CommandCallback) -> CommandCallback:
    """Add `--kubeconfig` and `--context`, which select a cluster as they do for kubectl."""
    command = click.option("--context", metavar="NAME", help="The kubeconfig context to use.")(command)
    return click.option(
        "--kubeconfig",
        metavar="FILE",
        type=PATH_TYPE,
        help="The kubeconfig file; overrides KUBECONFIG and ~/.kube/config.",
    )(command)


def add_scope_options(command: CommandCallback) -> CommandCallback:
    """Add `--namespace` and `--all-namespaces`."""
    command = click.option("-A", "--all-namespaces", is_flag=True, help="Read all namespaces.")(command)
    return add_namespace_option("The namespace to read. Defaults to that of the kubeconfig context.")(command)
