"""Helpers for tests that use the fake E2B service."""


def get_only_sandbox(service):
    (sandbox,) = service.sandboxes.values()
    return sandbox
