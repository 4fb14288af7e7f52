"""Undo, with its audit records. `seamkit undo` and `Sandbox.undo` share it."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.guards import FileRequest
from seamkit.policies.audit.records import encode_record, encode_shared_fields
from seamkit.policies.audit.writer import AuditLog
from seamkit.providers.workspace.host_io import run_host_io, translate_host_errors
from seamkit.providers.workspace.undo.entries import LogHeader, LogKind, get_undo_directory
from seamkit.providers.workspace.undo.report import UndoReport
from seamkit.providers.workspace.undo.revert import create_in_place_error, revert_log
from seamkit.state.paths import get_state_directory
lazy from seamkit.core.deployment import Deployment

logger = logging.getLogger("seamkit")


async def undo_deployment(
    deployment: Deployment, sandbox_id: str, redact: Callable[[str], str]
) -> UndoReport:
    """Revert the changes of an open sandbox on the host, and transfer the result to its copy."""
    if not deployment.host_workspace:
        raise InvalidArgument("undo needs a workspace on the host, and this sandbox has none")
    if not (workspace_sync := deployment.workspace_sync):
        raise create_in_place_error(sandbox_id)
    await workspace_sync.sync()
    directory = get_undo_directory(get_state_directory()) / sandbox_id
    header = LogHeader(directory, LogKind.SANDBOX, str(deployment.host_workspace))
    if not header.log_path.exists():
        return UndoReport(sandbox_id)
    report = await run_host_io(undo_changes, header, deployment.config.audit, redact)
    await workspace_sync.sync()
    return report


def undo_changes(
    header: LogHeader, audit_path: Path | None, redact: Callable[[str], str] = str
) -> UndoReport:
    """Revert the changes in a log, and write an audit record for each path. This blocks."""
    audit_log = AuditLog(audit_path) if audit_path else None
    outcomes: dict[str, str] = {}
    try:
        with translate_host_errors():
            report = revert_log(header)
        outcomes = _list_outcomes(header, report)
        return report
    except BaseException as error:
        outcomes = {header.workspace: type(error).__name__}
        raise
    finally:
        if audit_log:
            _write_audit_records(audit_log, header, outcomes, redact)


def _list_outcomes(header: LogHeader, report: UndoReport) -> dict[str, str]:
    """Return the outcome for each absolute path. The workspace's own is a summary."""
    outcomes = (
        dict.fromkeys([*report.restored, *report.git], "restored")
        | dict.fromkeys(report.removed, "removed")
        | {path: f"skipped: {reason}" for path, reason in report.skipped.items()}
    )
    summary = f"saved as {report.undo_id}" if report.undo_id else "nothing changed"
    return {os.path.join(header.workspace, path): text for path, text in outcomes.items()} | {
        header.workspace: summary
    }


def _write_audit_records(
    audit_log: AuditLog, header: LogHeader, outcomes: dict[str, str], redact: Callable[[str], str]
) -> None:
    fields = encode_shared_fields(sandbox=header.id, policy="", workspace=header.workspace, home="")
    try:
        for path, outcome in outcomes.items():
            request = FileRequest("", "undo", "write", path)
            audit_log.write(encode_record(fields, request, "allowed", "", outcome, 0, redact))
    except OSError as error:  # The caller must still get the report.
        logger.error("cannot write an audit record to %s: %s", audit_log.path, error)
    finally:
        audit_log.close()
