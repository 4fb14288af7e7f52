"""The public names of the LLM seam: its data, its errors, and models that need no server."""

from seamkit.capabilities.llm import (
    AuthFailed,
    ContextOverflow,
    Delta,
    Message,
    Model,
    ModelError,
    ModelUnavailable,
    Prompt,
    QuotaExceeded,
    RateLimited,
    Reply,
    Retry,
    Route,
    StreamCut,
    ToolCall,
    ToolSpec,
    Usage,
)
from seamkit.capabilities.llm_seam import LLM
from seamkit.providers.llm.scripted import Replay, Scripted

__all__ = [
    "LLM",
    "AuthFailed",
    "ContextOverflow",
    "Delta",
    "Message",
    "Model",
    "ModelError",
    "ModelUnavailable",
    "Prompt",
    "QuotaExceeded",
    "RateLimited",
    "Replay",
    "Reply",
    "Retry",
    "Route",
    "Scripted",
    "StreamCut",
    "ToolCall",
    "ToolSpec",
    "Usage",
]
