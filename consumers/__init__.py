"""Code that uses the seams: tools, the MCP server, adapters and the agent. Imports no provider."""
