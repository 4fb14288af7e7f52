plugin:
  name: sample
  entry: sample.py
  permissions: [shell.run]
  filesystem: {read: [.], write: [.]}
