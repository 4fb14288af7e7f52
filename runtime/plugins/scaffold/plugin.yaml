# Everything that the plugin may access. Whatever is not listed here is denied.
plugin:
  name: "NAME"
  entry: tools.py              # or, for an MCP server: command: [python3, server.py]
  permissions: [fs.read]       # also fs.write, image.read, shell.run, subprocess.spawn, model.invoke
  filesystem: {read: [.], write: []}   # relative to the workspace
  network: {allow: []}
  secrets: []                  # environment variables; the config entry must list them too
