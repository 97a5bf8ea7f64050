import base64
import re
from urllib.parse import urlsplit

import click
from click.core import ParameterSource

from webhook import pki
from webhook.cli import options
from webhook.documents.config import parse_config
from webhook.documents.files import read_text
from webhook.documents.serializer import dump_yaml
from webhook.errors import PodwrightError
from webhook.install import parameters
from webhook.install.objects import build_install_manifests
from webhook.install.parameters import InstallParameters
from webhook.install.webhook_configurations import build_webhook_configurations, make_url_client_config_factory

_IN_CLUSTER_OPTIONS = ("image", "tls", "client_ca", "network_policy", "monitoring")


def _validate_url(_context: click.Context, _parameter: click.Parameter, url: str | None) -> str | None:
    if url is None:
        return None
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme == "https" and parts.hostname and parts.port != 0
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if not is_valid or re.search(r"[\s?#]", url) or "@" in parts.netloc:
        raise click.BadParameter("expected https://HOST[:PORT][/PATH], without user info, query or fragment")
    return url


def _validate_image(_context: click.Context, _parameter: click.Parameter, image: str) -> str:
    if not re.fullmatch(r"[\w\[][\w.:/@\[\]-]*", image, re.ASCII):
        raise click.BadParameter(f"{image!r} is not an image reference, such as registry.example.com/podwright:1")
    return image


def _read_ca_bundle(path: str | None) -> bytes:
    """Return the PEM certificates in the file `path`. A private key in the same file must not reach the cluster."""
    if path is None:
        return b""
    if not (certificates := pki.parse_certificates(read_text(path).encode())):
        raise PodwrightError(f"{path}: contains no PEM certificate")
    return pki.encode_pem_bundle(certificates)


@click.command("manifests")
@options.add_config_option
@options.add_webhook_namespace_option
@click.option(
    "--image", default=InstallParameters.image, callback=_validate_image, help="The image that you built and pushed."
)
@click.option(
    "--tls",
    type=click.Choice(parameters.TLS_MODES),
    default=parameters.TLS_SELF_MANAGED,
    help="The certificate source: the server itself, cert-manager, or files in the Secret podwright-serving.",
)
@click.option(
    "--client-ca", metavar="FILE", type=options.PATH_TYPE, help="Require a client certificate signed by this CA."
)
@click.option("--network-policy", is_flag=True, help="Add a NetworkPolicy.")
@click.option("--monitoring", is_flag=True, help="Add a ServiceMonitor and a PrometheusRule.")
@click.option(
    "--url", callback=_validate_url, help="Print only the webhook configurations, for a server outside the cluster."
)
@click.option(
    "--ca-file",
    metavar="FILE",
    type=options.PATH_TYPE,
    help="With --url or --tls files: the CA bundle that the API server trusts.",
)
@click.pass_context
def command(
    context: click.Context,
    config: str | None,
    namespace: str,
    image: str,
    tls: str,
    client_ca: str | None,
    network_policy: bool,
    monitoring: bool,
    url: str | None,
    ca_file: str | None,
) -> None:
    """Print the installation manifests as deterministic YAML.

    \b
    podwright manifests --image IMAGE | kubectl apply -f -
    """
    for name in _IN_CLUSTER_OPTIONS if url else ():
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name.replace('_', '-')} has no effect with --url")
    if bool(ca_file) != bool(url or tls == parameters.TLS_FILES):
        raise click.UsageError("--ca-file is required with --url or --tls files, and not allowed otherwise")
    config_text = read_text(config) if config else parameters.DEFAULT_CONFIG_TEXT
    parsed_config = parse_config(config_text, config or "the default config")
    features = parameters.compute_enabled_features(parsed_config)
    ca_bundle = _read_ca_bundle(ca_file)
    if url:
        manifests = build_webhook_configurations(make_url_client_config_factory(url, ca_bundle), namespace, features)
    else:
        feature_options = {
            parameters.FEATURE_MUTUAL_TLS: client_ca,
            parameters.FEATURE_NETWORK_POLICY: network_policy,
            parameters.FEATURE_MONITORING: monitoring,
        }
        features |= {tls, *filter(feature_options.get, feature_options)}
        encoded_ca_bundle = base64.b64encode(ca_bundle).decode()
        client_ca_bundle = _read_ca_bundle(client_ca).decode()
        manifests = build_install_manifests(
            InstallParameters(
                features,
                namespace,
                image,
                config_text,
                encoded_ca_bundle,
                client_ca_bundle,
                tuple(parsed_config.exempt_namespaces),
            )
        )
    click.echo(dump_yaml(manifests).encode(), nl=False)
