"""Masks: the mounts that enforce deny rules inside a granted tree. Start at `manager`."""
