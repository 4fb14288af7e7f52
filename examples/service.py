"""A FastAPI service with one sandbox for each conversation. Add your own authentication.

uvicorn --app-dir examples service:app

A sandbox is open only during a request. Between requests, the target keeps its files for `ttl`.
"""

import os
import uuid
from dataclasses import dataclass, field
from typing import Any

import anyio
from fastapi import FastAPI, HTTPException

import seamkit

# `workspace` is unset, so each sandbox gets its own empty workspace.
CONFIG = {
    "provider": {"type": "docker", "image": os.environ.get("IMAGE", "python:3.15-slim")},
    "ttl": "1h",
}


@dataclass
class Conversation:
    ref: seamkit.Ref  # JSON-serializable: a production service stores it in a database.
    lock: anyio.Lock = field(default_factory=anyio.Lock)  # One client is attached at a time.


app = FastAPI()
conversations: dict[str, Conversation] = {}


def get_conversation(conversation_id: str) -> Conversation:
    if conversation_id not in conversations:
        raise HTTPException(404, "No such conversation.")
    return conversations[conversation_id]


@app.post("/conversations")
async def create_conversation() -> str:
    conversation_id = uuid.uuid4().hex
    async with seamkit.open(CONFIG) as box:
        conversations[conversation_id] = Conversation(await box.detach())
    return conversation_id


@app.post("/conversations/{conversation_id}/tools/{tool}")
async def call_tool(conversation_id: str, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
    conversation = get_conversation(conversation_id)
    try:
        async with conversation.lock, seamkit.open(CONFIG, attach=conversation.ref) as box:
            result = await box.tools.call(tool, arguments)
    except seamkit.SandboxLost as error:
        raise HTTPException(410, "The conversation's files have expired.") from error
    return {"text": result.text, "is_error": result.is_error}


@app.delete("/conversations/{conversation_id}")
async def delete_conversation(conversation_id: str) -> None:
    conversation = get_conversation(conversation_id)
    del conversations[conversation_id]
    async with conversation.lock:
        await seamkit.destroy(CONFIG, conversation.ref)
