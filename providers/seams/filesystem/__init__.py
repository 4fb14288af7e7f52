"""The host's side of the `fs` seam.

A call such as `box.fs.read_lines` passes through:

1. `seam`, which validates the arguments;
2. `authorization`, which has the guards check the path;
3. `contents`, `listing`, `entries`, `search` or `transfer`, which send a request that
   `portable.protocol.messages` defines;
4. its handler in `worker.operations`, which makes the system calls under the kernel's confinement.
"""
