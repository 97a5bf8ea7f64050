"""The config of the cluster on which `audit` and `topology` are tested."""

DEDICATED_POOL = {"label": "example.com/for", "value": "db", "requirePodLabels": {"tier": "db"}, "confine": True}
AUDIT_CONFIG = {"priority": {"default": "standard"}, "hosts": {"dedicated": [DEDICATED_POOL]}}
