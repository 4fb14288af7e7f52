"""Confined Python plugins, which run in a separate process and use the seams by RPC.

Host process:       launch, exports
Plugin process:     guest, proxies
Both:               peer, framing, codec, messages, interface
"""
