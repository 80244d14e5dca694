"""Classifies psycopg's errors, and describes them without the values that their messages can quote."""

from __future__ import annotations

from typing import Any

import psycopg

# Lost connection, deadlock or serialization failure, too many clients, lock timeout, statement timeout, shutdown,
# a primary that has become a standby, and a transaction ended for idling.
_TRANSIENT_STATES = ("08", "40", "53300", "55P03", "57014", "57P", "25006", "25P03")
_LOGIN_REFUSALS = ("password", "authentication", "does not exist", "pg_hba", "no such", "permission denied")
_BROKEN_PROTOCOL = (psycopg.InternalError, psycopg.DatabaseError)
# A bad value, a violated constraint, a view's check option, a value too large or too deep, and PL/pgSQL's own.
_ROW_FAULTS = ("22", "23", "44", "54000", "54001", "P0")
# The server's functions that raise a trigger's own error, and a row-level security violation.
_RAISE, _POLICY_CHECK = "exec_stmt_raise", "ExecWithCheckOptions"


def is_transient(error: BaseException) -> bool:
    if state := getattr(error, "sqlstate", None):
        return bool(state.startswith(_TRANSIENT_STATES))
    # libpq gives no code for a failure to connect, nor psycopg for a dying connection's stray replies.
    refused = any(phrase in str(error).lower() for phrase in _LOGIN_REFUSALS)
    broken = isinstance(error, psycopg.OperationalError) or type(error) in _BROKEN_PROTOCOL
    return broken and not (refused and "socket" not in str(error))


def is_row_fault(error: Any) -> bool:
    return not is_transient(error) and _may_quote_row(error)


def describe_error(error: Any) -> str:
    if not _may_quote_row(error):
        return str(error.diag.message_primary or error).partition("\n")[0]
    constraint = error.diag.constraint_name
    return f"SQLSTATE {error.sqlstate}" + (f" from the constraint {constraint}" if constraint else "")


def _may_quote_row(error: Any) -> bool:
    if not error.sqlstate:
        # psycopg itself refuses NUL in text.
        return isinstance(error, psycopg.DataError)
    return bool(error.sqlstate.startswith(_ROW_FAULTS) or error.diag.source_function in (_RAISE, _POLICY_CHECK))
