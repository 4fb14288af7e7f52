"""An `Enforcer` for the LLM seam that records requests and denies the given models."""

from contextlib import asynccontextmanager

from seamkit.capabilities.errors import Denied
from seamkit.capabilities.guards import Outcome


class RecordingEnforcer:
    plugin = "tester"

    def __init__(self, denied_models=()):
        self.denied_models, self.requests = denied_models, []

    @asynccontextmanager
    async def authorize_request(self, request):
        self.requests.append(request)
        if request.model in self.denied_models:
            raise Denied(request.model, rule="allow.models")
        yield Outcome()
