"""Synchronization of the host's workspace with its copy in the target.

    engine          decides when to sync, and reports the result as notices
    merge           one pull or push: a three-way merge against the base versions
    tracker         how the paths of a change set differ from their base versions
    channel         applying differences to the other replica, with the journal
    filters         applying the rules to those differences
    held            changes that are saved for review
    deferred        new git-ignored files that are pulled in the background
    skipped         the paths that are not transferred, each reported once
    reset           the first copy, or the reset of a cached one
    cache_index     which files of a cached copy can be reused
    journal         the base versions, stored on the host
    rules           which paths may be transferred

A pull transfers changes from the sandbox to the host, and a push from the host to the sandbox.
The base version of a path is the last one that both replicas had.
"""
