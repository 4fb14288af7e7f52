"""Synchronization of the host's git repositories with their copies in the sandbox.

sync               coordinates the modules below, for every repository in the workspace
discovery          finds the host's repositories
export             builds the sandbox's git directory, with the `export_*` modules
configuration      the part of the user's config that the sandbox gets
filters, lfs       filter drivers in the sandbox, and the Git LFS objects that it creates
creation           builds the host's, for a repository that the sandbox created
repository_sync    one repository: its replicas, their bases, and when to pull and push
replicas           each side's state (see `portable.git.state`) and its changes
merge              the three-way merge of that state
puller, pusher     one transfer to the host, and one to the sandbox
validation         the allow-list of keys and values
protected_content  the write rules, for staged and committed content
objects, bundles   transfer of objects, and the fallback if the host cannot receive them
host_writer        reverts changes, and keeps rejected commits below `refs/seamkit/`
base_log           stores the bases
commands           runs git on either side
queries            runs the host's git for `export` and `configuration`
"""
