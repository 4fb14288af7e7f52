plugin:
  name: vision-reviewer
  entry: reviewer.py
  permissions: [image.read, model.invoke]
  network: {allow: [api.example-model.com]}
  filesystem: {read: [/workspace/assets], write: []}
  secrets: [VISION_PROVIDER_KEY]
