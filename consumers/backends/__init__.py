"""Backends that run a framework's tools in a sandbox. The public module is `seamkit.backends`."""
