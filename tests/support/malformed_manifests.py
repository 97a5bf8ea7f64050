"""Manifests that each contain one indentation or punctuation error."""

import re

from webhook.documents.parser import Document, parse_documents

VALID_MANIFEST = """\
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  labels:
    app: web
spec:
  replicas: 2
  selector:
    matchLabels:
      app: web
  template:
    metadata:
      labels:
        app: web
    spec:
      priorityClassName: high
      nodeSelector:
        pool: a
      tolerations:
      - key: dedicated
        operator: Equal
        effect: NoSchedule
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: zone
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app: web
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: disk
                operator: Exists
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 1
            podAffinityTerm:
              topologyKey: zone
      containers:
      - name: app
        image: web
        args:
        - quiet
        env:
        - name: A
          value: b
        ports:
        - containerPort: 80
          name: http
        resources:
          limits:
            cpu: 1
        readinessProbe:
          httpGet:
            port: http
        volumeMounts:
        - name: data
          mountPath: /data
      volumes:
      - name: data
        emptyDir: {}
"""


def generate_malformed_manifests():
    """Yield the text and parsed value of each variant of VALID_MANIFEST that is still valid YAML.

    A field is re-indented together with its nested lines.
    """
    lines = VALID_MANIFEST.splitlines(keepends=True)
    for start in range(lines.index("spec:\n"), len(lines)):
        line, indent_width = lines[start], _get_indent_width(lines[start])
        end = next(
            (index for index in range(start + 1, len(lines)) if _get_indent_width(lines[index]) <= indent_width),
            len(lines),
        )
        block, nested_lines = lines[start:end], lines[start + 1 : end]
        for replacement in (
            *([block_line.removeprefix(" " * width) for block_line in block] for width in (2, 4)),
            ["  " + block_line for block_line in block],
            [line.replace("- ", "  "), *nested_lines],
            [re.sub(r"  (?=\w)", "- ", line, count=1), *nested_lines],
            [re.sub(r"(?=\w)", "- ", line, count=1), *("  " + block_line for block_line in nested_lines)],
            [line.replace(":", "z:", 1), *nested_lines],
            nested_lines,
        ):
            text = "".join([*lines[:start], *replacement, *lines[end:]])
            (document,) = parse_documents(text, "malformed.yaml")
            if (
                text != VALID_MANIFEST
                and isinstance(document, Document)
                and (replacement or line.lstrip().startswith("-"))
            ):
                yield text, document.value


def _get_indent_width(line):
    return len(line) - len(line.lstrip(" -"))
