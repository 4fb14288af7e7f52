# The workspace is read-only. /tmp and HOME stay writable.
policy:
  allow:
    write: []
