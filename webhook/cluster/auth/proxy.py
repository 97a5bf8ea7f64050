"""Chooses the proxy for an API server as kubectl does.

aiohttp's `trust_env` ignores CIDRs in NO_PROXY, skips unsupported proxies, and reads credentials from ~/.netrc.
"""

import os
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, urlsplit

from webhook.cluster.auth.kubeconfig import ClusterInfo
from webhook.errors import PodwrightError

_LOOPBACK_HOSTS = ("localhost", "127.0.0.0/8", "::1")


def resolve_proxy_url(cluster: ClusterInfo) -> str:
    """Return the proxy's URL, or "" for a direct connection."""
    server = urlsplit(cluster.server)
    source, proxy = "proxy-url", cluster.proxy_url
    if not proxy:
        source = f"{server.scheme.upper()}_PROXY"
        proxy = _get_environment_variable(source)
        no_proxy_entries = (*_LOOPBACK_HOSTS, *_get_environment_variable("NO_PROXY").split(","))
        if not proxy or any(_matches_no_proxy_entry(entry.strip(), server) for entry in no_proxy_entries):
            return ""
        proxy = proxy if "://" in proxy else f"http://{proxy}"
    if urlsplit(proxy).scheme not in ("http", "https"):
        raise PodwrightError(
            f"{source} must be an http:// or https:// proxy; for SOCKS, connect through `kubectl proxy`"
        )
    if not _has_valid_address(urlsplit(proxy)):
        raise PodwrightError(f"{source} has no valid host and port; percent-encode any password in it")
    return proxy


def _has_valid_address(url: SplitResult) -> bool:
    """Return whether `url` has a valid host and port. aiohttp's error would quote the URL with its password."""
    try:
        return bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def _get_environment_variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _matches_no_proxy_entry(entry: str, server: SplitResult) -> bool:
    """Return whether `entry` matches `server`. It is `*`, a CIDR, or an address or domain with an optional port."""
    host = server.hostname or ""
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry, strict=False)
    port = server.port or (443 if server.scheme == "https" else 80)
    name = entry.lower().removesuffix(f":{port}").strip("[]").removeprefix("*")
    # With a leading dot, a domain matches only its subdomains.
    return entry == "*" or host == name or (bool(name) and host.endswith(f".{name.removeprefix('.')}"))
