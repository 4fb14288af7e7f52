# The reference MCP filesystem server, configured to serve /. It sees only docs/.
# Run `npm install --ignore-scripts` in this directory first.
plugin:
  name: filesystem
  command: [node, node_modules/@modelcontextprotocol/server-filesystem/dist/index.js, /]
  filesystem: {read: [docs]}
