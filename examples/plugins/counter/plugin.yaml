plugin:
  name: counter
  entry: counter.py
  permissions: [fs.read, subprocess.spawn]
  filesystem: {read: [notes]}
