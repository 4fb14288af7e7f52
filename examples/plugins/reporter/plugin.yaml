plugin:
  name: reporter
  entry: reporter.py
  permissions: [fs.write, subprocess.spawn]
  filesystem: {write: [reports]}
