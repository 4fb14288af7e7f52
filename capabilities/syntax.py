"""Path syntax that rules, manifests and file calls share."""

WORKSPACE = "/workspace"
"""An alias of the workspace, whatever its real path is."""
