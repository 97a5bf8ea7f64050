"""kubectl's syntax for types, names and label selectors."""

import pytest

from tests.support.reports import run_cli
from webhook.api.selectors import matches_label_selector
from webhook.cli.selection import parse_label_selector, parse_object_refs


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("deploy/web", ["Deployment web"]),
        ("deployment.apps/web Deployments.v1.apps/api", ["Deployment web", "Deployment api"]),
        ("po/web-0 pods.v1./web.1", ["Pod web-0", "Pod web.1"]),
        ("sts db queue", ["StatefulSet db", "StatefulSet queue"]),
        (
            "ds/a rs/b rc/c jobs.batch/d cj/e",
            ["DaemonSet a", "ReplicaSet b", "ReplicationController c", "Job d", "CronJob e"],
        ),
        ("deploy,sts", ["Deployment", "StatefulSet"]),
    ],
)
def test_parse_object_refs_accepts_kubectl_spellings(arguments, expected):
    assert list(map(str, parse_object_refs(None, None, arguments.split()))) == expected


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("app=web", True),
        ("app == web, tier!=db", True),
        ("app=web,tier=db", False),
        ("app in (api, web),!canary", True),
        ("app notin (api,web)", False),
        ("example.com/shard", True),
        ("!app", False),
        ("example.com/shard>2,example.com/shard<4", True),
        ("app=", False),
    ],
)
def test_parse_label_selector_matches_like_kubernetes(selector, expected):
    assert matches_label_selector(parse_label_selector(selector), {"app": "web", "example.com/shard": "3"}) == expected


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["explain", "deplyoment/web"], "unknown type 'deplyoment'; did you mean 'deployment'?"),
        (["explain", "rollout/web"], "For another kind, name one of its pods"),
        (["explain", "web"], "unknown type 'web'"),
        (["explain", "statefulsets.apps.kruise.io/db"], "unknown type"),
        (["explain", "deploy"], "name exactly one object"),
        (["explain", "deploy/web", "sts/db"], "name exactly one object"),
        (["explain", "deploy", "deploy/web"], "either TYPE/NAME or TYPE NAME"),
        (["explain", "deploy/"], "'' is not an object name"),
        (["explain", "deploy/shop/web"], "'shop/web' is not an object name"),
        (["topology", "deploy/web", "-A"], "a name cannot be combined with -A"),
        (["audit", "deploy/web", "-l", "app=web"], "a name cannot be combined with -l"),
        *(
            (["audit", "-l", text], "is not a label requirement")
            for text in ("a=b,", "a in (b", "a b", "=b", "a>b", "a=b=c")
        ),
    ],
)
def test_command_rejects_invalid_selection(arguments, expected_error):
    invocation = run_cli(*arguments)
    assert invocation.exit_code == 2
    assert expected_error in invocation.stderr
