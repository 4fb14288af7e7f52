"""The minimal server for a call: one process, with no confinement, guard or log.

A request is a line with a verb, a name and a size, and then that many bytes.
"""

import os
import sys

requests, replies = sys.stdin.buffer, sys.stdout.buffer
for line in requests:
    verb, name, size = line.decode().split()
    data, reply = requests.read(int(size)), b""
    if verb == "read":
        with open(name, "rb", buffering=0) as file:
            reply = file.read()
    elif verb == "write":
        with open("temporary", "wb", buffering=0) as file:
            file.write(data)
        os.rename("temporary", name)
    else:
        reply = b"%d" % os.waitpid(os.posix_spawnp(name, [name], {}), 0)[1]
    replies.write(b"%d\n%s" % (len(reply), reply))
    replies.flush()
