"""Authorization: rules, grants, guards, approval, redaction and audit. Provider-independent."""
