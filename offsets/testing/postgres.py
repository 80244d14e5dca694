"""A real Postgres server on loopback, and PgBouncer in front of it."""

from __future__ import annotations

import glob
import os
import secrets
import shutil
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg
from psycopg import sql

from offsets.errors import ConfigError, OffsetsError
from offsets.testing.ports import free_port, is_listening
from offsets.testing.processes import Child

# Neither server agrees to run as root.
_USER = "nobody" if os.geteuid() == 0 else None


def find_program(name: str) -> str:
    """Debian keeps its database servers off PATH."""
    folders = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), os.environ["PATH"], "/usr/sbin"]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise ConfigError(f"The program {name} was not found. Install it, or add its folder to PATH.")


class LocalPostgres:
    """Use as a context manager. `settings` are server settings, such as `timezone="UTC"`."""

    def __init__(self, **settings: object) -> None:
        self.port = free_port()
        self.password = secrets.token_hex(12)
        self._settings = {"listen_addresses": "127.0.0.1", "port": self.port, **settings}
        self._cleanup = ExitStack()

    def __enter__(self) -> LocalPostgres:
        with ExitStack() as cleanup:
            self.directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="offsets-pg-")))
            if _USER:
                shutil.chown(self.directory, _USER)
            (self.directory / "password").write_text(self.password)
            options = "-U", "postgres", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--locale=C"
            with self._run("initdb", "-D", "data", "--no-sync", *options) as initdb:
                if initdb.wait():
                    raise OffsetsError(f"initdb failed:\n{initdb.output}")
            self.start()
            cleanup.callback(self.crash)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(self) -> None:
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        self.server = self._run("postgres", "-D", "data", "--unix_socket_directories=", *settings)
        self.server.wait_for_output("ready to accept")

    def stop(self) -> None:
        """A fast, clean shutdown."""
        self._end(signal.SIGINT)

    def crash(self) -> None:
        """End every server process with no checkpoint; `start` then recovers from the log."""
        self._end(signal.SIGQUIT)

    def make_replica(self) -> None:
        """A standby that has all that is committed now, and gets nothing more."""
        with self._run("pg_basebackup", "-d", self.url(), "-D", "replica", "-c", "fast", "--no-sync") as backup:
            if backup.wait():
                raise OffsetsError(f"pg_basebackup failed:\n{backup.output}")
        (self.directory / "replica/standby.signal").touch()

    def fail_over(self) -> None:
        """Lose the primary, and promote the replica at its address."""
        self.crash()
        shutil.rmtree(self.directory / "data")
        (self.directory / "replica").rename(self.directory / "data")
        self.start()
        self._execute(sql.SQL("SELECT pg_promote()"))

    def _end(self, number: signal.Signals) -> None:
        self.server.process.send_signal(number)
        self.server.wait()
        self.server.kill()

    def url(self, database: str = "postgres", port: int | None = None) -> str:
        return f"postgresql://postgres:{self.password}@127.0.0.1:{port or self.port}/{database}"

    def create_database(self, name: str) -> str:
        self._execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        return self.url(name)

    def drop_database(self, name: str) -> None:
        self._execute(sql.SQL("DROP DATABASE {} WITH (FORCE)").format(sql.Identifier(name)))

    def _execute(self, statement: sql.Composed | sql.SQL) -> None:
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    def start_pgbouncer(self, pool_size: int) -> int:
        """Start PgBouncer in transaction mode, and return its port."""
        port = free_port()
        (self.directory / "users").write_text(f'"postgres" "{self.password}"\n')
        (self.directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            f"pool_mode = transaction\ndefault_pool_size = {pool_size}\nserver_login_retry = 0.2\n"
        )
        bouncer = self._cleanup.enter_context(self._run("pgbouncer", "pgbouncer.ini"))
        bouncer.wait_for(lambda: is_listening(port), "PgBouncer")
        return port

    def _run(self, program: str, *arguments: str) -> Child:
        log = self.directory / f"{program}.log"
        return Child([find_program(program), *arguments], log, cwd=self.directory, user=_USER)
