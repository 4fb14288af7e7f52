"""A real worker, whose frames a test rewrites on their way to the host."""

import copy
from dataclasses import dataclass, field, replace

import anyio

import seamkit
from seamkit.providers.local import Local
from seamkit.providers.portable.protocol import frames
from seamkit.providers.worker.bootstrap import GREETING_MARKER

INVALID_VALUES = [
    None,
    True,
    -1,
    10**30,
    float("nan"),
    "",
    "../\0\ud800",
    [],
    [[None] * 3],
    {"a": {}},
]


def forward_unchanged(frame):
    return bytes(frame.raw)


@dataclass
class InterceptingProvider:
    rewrite: object = forward_unchanged
    """Maps a frame to the bytes that the host receives, or to an iterator of such bytes."""
    blocks_sends: bool = False
    links: list = field(default_factory=list)

    async def connect(self, launch):
        self.links.append(InterceptingLink(self, await Local().connect(launch)))
        return self.links[-1]

    def open(self, workspace):
        config = seamkit.load_config({"workspace": str(workspace)})
        return seamkit.open(replace(config, provider=self))


class InterceptingLink:
    def __init__(self, interceptor, inner):
        self.place, self.diagnose, self.aclose = inner.place, inner.diagnose, inner.aclose
        self._interceptor, self._inner = interceptor, inner
        self._decoder = frames.Decoder()
        self.pending_output = iter(())

    def send_nowait(self, data):
        return 0 if self._interceptor.blocks_sends else self._inner.send_nowait(data)

    async def send(self, data):
        while self._interceptor.blocks_sends:
            await anyio.sleep(0.01)
        await self._inner.send(data)

    async def receive(self):
        while True:
            if data := next(self.pending_output, None):
                await anyio.lowlevel.checkpoint()
                return data
            data = await self._inner.receive()
            if not data or data.startswith(GREETING_MARKER):
                return data
            self.pending_output = self._rewrite_frames(self._decoder.feed(data))

    def _rewrite_frames(self, received_frames):
        for frame in received_frames:
            replacement = self._interceptor.rewrite(frame)
            yield from filter(
                None, [replacement] if isinstance(replacement, bytes) else replacement
            )


def generate_corruptions(value):
    """Yield copies of `value` in which one part is replaced by an invalid value, or removed."""
    yield from INVALID_VALUES
    if isinstance(value, dict | list):
        for key in list(value)[:16] if isinstance(value, dict) else range(min(len(value), 5)):
            for part in generate_corruptions(value[key]):
                corrupted = copy.copy(value)
                corrupted[key] = part
                yield corrupted
            corrupted = copy.copy(value)
            del corrupted[key]
            yield corrupted
