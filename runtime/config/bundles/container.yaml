# For a disposable task image: use its own user and HOME, and allow every write. No network.
policy:
  disposable: true
