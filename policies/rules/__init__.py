"""The syntax and matching of each kind of rule: paths, hosts and commands."""
