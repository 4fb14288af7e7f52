"""Operations on the workspace as a whole: sync between the host and a copy, and checkpoints.

    sync/           the three-way merge of files, and the engine that schedules it
    git/            the transfer of repositories and commits
    checkpoints/    checkpoint, diff and restore
    replica, index  one copy of the workspace, and the cached versions of its paths

Paths are relative to the workspace unless their name says otherwise.
`portable.archive.content_versions` defines versions.
"""
