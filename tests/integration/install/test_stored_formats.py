"""The config and the Secret that the first release stored can still be read."""

import base64

import yaml

from tests.support.installed import InstalledCluster, fetch_serving_certificate
from tests.support.paths import REPOSITORY_ROOT
from webhook import pki
from webhook.documents.config import load_config
from webhook.install.names import format_service_host
from webhook.sandbox import builders

CONFIG_PATH = REPOSITORY_ROOT / "tests/fixtures/config-0.1.0.yaml"


def test_first_release_config_loads_with_all_keys():
    assert load_config(str(CONFIG_PATH)).model_dump(by_alias=True, exclude_unset=True) == yaml.safe_load(
        CONFIG_PATH.read_text()
    )


def test_replica_serves_first_release_secret_without_modifying_it(kubernetes):
    ca = pki.generate_ca()
    serving_key_pair = pki.issue_certificate(ca, [format_service_host("podwright")])
    files = {
        "ca.crt": ca.certificate_pem,
        "ca.key": ca.key_pem,
        "tls.crt": serving_key_pair.certificate_pem,
        "tls.key": serving_key_pair.key_pem,
    }
    assert files["ca.key"].startswith(b"-----BEGIN EC PRIVATE"), "the first release wrote SEC 1 keys"
    data = {name: base64.b64encode(pem).decode() for name, pem in files.items()}
    with InstalledCluster.start(kubernetes, controllers=False) as cluster:
        cluster.apply_default_manifests()
        secret = cluster.api.create(builders.build_manifest("Secret", "podwright-tls", "podwright", data=data))
        cluster.add_endpoints(replica := cluster.start_replica())
        assert cluster.is_mutating_pods()
        assert fetch_serving_certificate(replica) == serving_key_pair.certificate
        assert cluster.api.get("Secret", "podwright-tls", "podwright") == secret
