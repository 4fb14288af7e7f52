plugin:
  name: file-size
  entry: file_size.py
  permissions: [fs.read]
  filesystem: {read: [/workspace], write: []}
