"""Handles one AdmissionReview: decodes it, computes the decision, then encodes and records the result."""

import logging
import time
from typing import Any

from webhook.admission.decision import Decision
from webhook.admission.objects import admit_request
from webhook.admission.snapshot import Snapshot
from webhook.api.review import AdmissionRequest
from webhook.server.config_watcher import ConfigWatcher
from webhook.server.decoding import BadReviewError, decode_request
from webhook.server.encoding import encode_response
from webhook.server.metrics import ServerMetrics
from webhook.server.recorder import record_decision
from webhook.server.request_limits import check_request_limits
from webhook.server.snapshot_provider import SnapshotProvider

log = logging.getLogger(__name__)

# The HTTP status code and the response body.
ReviewResult = tuple[int, bytes]


class AdmissionHandler:
    def __init__(
        self, config_watcher: ConfigWatcher, snapshot_provider: SnapshotProvider, metrics: ServerMetrics
    ) -> None:
        self._config_watcher = config_watcher
        self._snapshot_provider = snapshot_provider
        self._metrics = metrics
        self.is_synced = False

    async def handle_review(self, endpoint: str, body: bytes | bytearray) -> ReviewResult:
        """Return the HTTP response to the AdmissionReview in `body`. `endpoint` is "mutate" or "validate"."""
        if not self.is_synced:
            return 503, b"the first sync with the cluster is not complete"
        start_time = time.perf_counter()
        try:
            request = decode_request(check_request_limits(body))
            decision = await self._decide_request(endpoint, request)
            result = 200, encode_response(request.uid, decision)
            outcome = record_decision(self._metrics, endpoint, request, decision)
        except BadReviewError as error:
            result, outcome = (error.status, str(error).encode()), "bad_request"
        except Exception:
            # Return no partial patch, so that the API server applies the webhook's failurePolicy.
            log.exception("a review failed")
            result, outcome = (500, b"internal error"), "error"
        self._metrics.record_review(endpoint, outcome, time.perf_counter() - start_time)
        return result

    async def _decide_request(self, endpoint: str, request: AdmissionRequest[Any]) -> Decision:
        resolver, validate_config_map = self._config_watcher.resolver, self._config_watcher.validate_config_map

        def compute_decision(snapshot: Snapshot) -> Decision:
            return admit_request(request, snapshot, resolver, validate_config_map, is_mutating=endpoint == "mutate")

        return await self._snapshot_provider.decide_request(request, resolver, compute_decision)
