"""Parsers for git's files. Git is never run here, because the sandbox controls the repository."""
