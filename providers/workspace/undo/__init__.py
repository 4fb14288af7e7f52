"""Saving the host's versions that sync displaces, and restoring them.

    entries         the stored format of an undo log
    log             writing one log
    replica         the host replica that writes through a log
    saved_versions  linking or copying a version into a log's directory
    renames         the atomic renames that replace a path
    open_file       detecting writes to a path that is being replaced
    temporaries     the journal of temporary names
    recovery        removing those names after a kill
    catalog         finding logs, and removing the expired ones
    history         what a log's entries require an undo to revert
    revert          undoing the changes in a log

Every function that does I/O blocks.
"""
