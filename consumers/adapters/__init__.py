"""A sandbox's tools in the format of each agent framework, one module per framework."""
