"""The policy's CEL text. test_admission_policy_cases.py evaluates it on an API server."""

from tests.support.admission import build_resolver
from webhook.admission.cel.policy import build_policy_expressions
from webhook.api.priority import PriorityClasses


def render_policy(**settings):
    return str(build_policy_expressions(build_resolver(**settings), PriorityClasses()))


def test_policy_reads_all_variables_through_dyn():
    long_names = [f"{'n' * 50}-{index}" for index in range(2000)]
    pool = {"label": "pool", "value": "db", "namespaces": long_names}
    text = render_policy(
        priority={"allowed": long_names}, overrides=[{"namespaces": long_names}], hosts={"dedicated": [pool]}
    )
    assert "dyn(variables).chunk" in text
    assert "variables." not in text


def test_policy_preserves_literals_that_resemble_variables():
    text = render_policy(priority={"allowed": ["variables.high"]}, infrastructureNamespaces=["variables*"])
    assert '"variables.high"' in text
    assert "^(variables.*)$" in text
