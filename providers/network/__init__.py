"""Network access for a sandbox: an HTTP proxy for allowed hosts, and port forwarding."""
