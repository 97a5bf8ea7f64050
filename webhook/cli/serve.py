from pathlib import Path
from typing import Any

import click
import uvloop

from webhook.cli import options
from webhook.install.names import METRICS_PORT, WEBHOOK_PORT
from webhook.server.lifecycle import ServerOptions, run_server

_PORT_TYPE = click.IntRange(1, 65535)
_PATH_TYPE = click.Path(path_type=Path)


@click.command("serve")
@click.option(
    "--kubeconfig",
    metavar="FILE",
    type=options.PATH_TYPE,
    help="Use this kubeconfig instead of the in-cluster configuration.",
)
@click.option(
    "--state",
    metavar="PATH",
    type=options.PATH_TYPE,
    multiple=True,
    help="Read cluster state from these manifests, not a cluster.",
)
@options.add_kubernetes_version_option
@options.add_config_option
@click.option("--tls-dir", metavar="DIR", type=_PATH_TYPE, help="The directory that contains tls.crt and tls.key.")
@click.option("--client-ca", metavar="FILE", type=_PATH_TYPE, help="Require a client certificate signed by this CA.")
@click.option("--host", default="", show_default="all", help="The address to listen on.")
@click.option("--port", default=WEBHOOK_PORT, type=_PORT_TYPE, help="The TLS port for /mutate and /validate.")
@click.option("--metrics-port", default=METRICS_PORT, type=_PORT_TYPE, help="The port for /healthz, /readyz, /metrics.")
@click.option("--drain-seconds", default=5, type=click.IntRange(0), help="Seconds to continue serving after SIGTERM.")
@options.add_webhook_namespace_option
def command(**option_values: Any) -> None:
    """Run the webhook.

    Without --config, the config is the ConfigMap `podwright` in the install namespace.
    Without --tls-dir, the server generates its certificates and stores them in the Secret `podwright-tls` there.
    """
    if option_values["kubeconfig"] and option_values["state"]:
        raise click.UsageError("--kubeconfig and --state are mutually exclusive")
    if option_values["minor_version"] and not option_values["state"]:
        raise click.UsageError("--kubernetes-version requires --state")
    uvloop.run(run_server(ServerOptions(**option_values)))
