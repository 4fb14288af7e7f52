"""A small MCP server on stdio, with only the standard library."""

import json
import os
import sys
import time

PATH_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
BACKTRACKING_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string", "pattern": "^(a+)+$"}},
}
SCHEMAS = {
    "cat": PATH_SCHEMA,
    "touch": PATH_SCHEMA,
    "match": BACKTRACKING_SCHEMA,
    "exit": {},
    "hang": {},
    "token": {},
}
SCHEMAS.update(("custom", json.loads(text)) for text in sys.argv[1:])


def send_message(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def run_tool(name, path=""):
    if name == "cat":
        with open(path) as file:
            return file.read()
    if name == "touch":
        open(path, "w").close()
    if name == "exit":
        sys.exit("exiting on request")
    if name == "hang":
        time.sleep(100)
    return os.environ.get("TOKEN", "none") if name == "token" else "done"


def handle_request(method, params):
    if method == "tools/list":  # One tool per page.
        page = int(params.get("cursor", 0))
        name = list(SCHEMAS)[page]
        cursor = {"nextCursor": str(page + 1)} if page + 1 < len(SCHEMAS) else {}
        return {"tools": [{"name": name, "inputSchema": SCHEMAS[name]}], **cursor}
    if method == "tools/call":
        try:
            return {
                "content": [
                    {"type": "text", "text": run_tool(params["name"], **params["arguments"])}
                ]
            }
        except OSError as error:
            return {"content": [{"type": "text", "text": str(error)}], "isError": True}
    return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}}


print("a banner", flush=True)
send_message(id="from-the-server", method="roots/list")
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request and "method" in request:
        send_message(id=request["id"], result=handle_request(request["method"], request["params"]))
