"""The changes of one replica, divided between the merge of files and the sync of git state."""

from __future__ import annotations

from seamkit.providers.portable.change_set import ROOT, ChangeSet


class WorkspaceChanges:
    def __init__(self) -> None:
        self.files = ChangeSet()
        self.has_git_changes = False
        self.working_trees: set[str] = set()
        """The directories whose `.git` may have changed."""

    def __bool__(self) -> bool:
        return self.has_git_changes or bool(self.files)

    def add_watcher_changes(self, changes: ChangeSet) -> None:
        """Add a change set of a `TreeWatcher`."""
        self.files.entries.update(filter(self._route_path, changes.entries))
        self.files.subtrees.update(filter(self._route_path, changes.subtrees))
        if changes.subtrees:  # A repository may have been moved or removed with one.
            self.has_git_changes = True

    def add_whole_tree(self) -> None:
        self.files.subtrees.add(ROOT)
        self.has_git_changes = True

    def update(self, other: WorkspaceChanges) -> None:
        self.files.update(other.files)
        self.has_git_changes |= other.has_git_changes
        self.working_trees |= other.working_trees

    def limit_size(self, max_path_count: int) -> None:
        """Replace the deepest paths with their parents' subtrees, down to `max_path_count`."""
        files = self.files
        while len(files.entries) + len(files.subtrees) > max_path_count:
            paths = files.entries | files.subtrees
            depth = max(path.count("/") for path in paths)
            deepest_paths = {path for path in paths if path.count("/") == depth}
            files.entries -= deepest_paths
            files.subtrees -= deepest_paths
            files.subtrees |= {path.rpartition("/")[0] for path in deepest_paths}
        if len(self.working_trees) > max_path_count:
            self.working_trees = set(sorted(self.working_trees, key=len)[:max_path_count])

    def _route_path(self, path: str) -> bool:
        """Record `path` if it belongs to a git directory. Otherwise return True."""
        working_tree, separator, _ = f"/{path}/".partition("/.git/")
        is_external = path.startswith("/")
        if not (separator or is_external):
            return True
        if not path.endswith(".lock"):  # Even `git status` creates one.
            self.has_git_changes = True
            if not is_external:
                self.working_trees.add(working_tree[1:])
        return False
