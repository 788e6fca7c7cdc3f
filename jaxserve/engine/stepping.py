"""The requests of a caller who steps the engine by hand, until their last output is taken."""

from __future__ import annotations

from jaxserve.core.request import Request
from jaxserve.engine.delivery import Delivery
from jaxserve.outputs import RequestOutput


class SteppedRequests:
    def __init__(self) -> None:
        self._requests: dict[str, Request] = {}  # by the caller's id
        self._deliveries: dict[Request, Delivery] = {}
        self._recheck = False

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._requests

    def add(self, delivery: Delivery) -> None:
        self._deliveries[delivery.request] = delivery
        self._requests[delivery.request_id] = delivery.request

    def remove(self, request_id: str) -> Request:
        request = self._requests[request_id]
        del self._requests[request_id]
        del self._deliveries[request]
        return request

    def recheck(self) -> None:
        """For a call that may advance or end requests without passing them to `outputs`."""
        self._recheck = True

    def outputs(self, changed: list[Request]) -> list[RequestOutput]:
        """The outputs that are due after a step. Requests that have finished are forgotten."""
        if self._recheck:
            # By id, since an interrupt in `remove` may have left a delivery behind.
            everyone = [self._deliveries[request] for request in self._requests.values()]
            due = [each for each in everyone if each.request.finished or each.has_news()]
        else:
            due = [self._deliveries[request] for request in changed if request in self._deliveries]
        self._recheck = False
        outputs = [each.output() for each in due if each.streams or each.request.finished]
        for output in outputs:
            if output.finished:
                self.remove(output.request_id)
        return outputs
