"""A store of each kind for the operator test, with a backup and a restore of its whole database."""

import sqlite3
from contextlib import closing

import psycopg
from sqlalchemy import make_url

import offsets
from tests.support.world import unique


class PostgresStore:
    def __init__(self, server):
        self.server, self.name = server, unique("store")
        self.url = server.create_database(self.name)
        offsets.migrate(self.url)

    def create_job_store(self):
        return self.url

    def execute(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def copy_database(self, source, target):
        with psycopg.connect(self.server.url(), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE IF EXISTS {target}")
            connection.execute(f"CREATE DATABASE {target} TEMPLATE {source} STRATEGY file_copy")

    def create_backup(self):
        self.copy_database(self.name, f"{self.name}_backup")

    def restore_backup(self):
        self.copy_database(f"{self.name}_backup", self.name)


class SqliteStore:
    def __init__(self, directory):
        self.url = f"sqlite:///{directory}/store.db"
        self.path = make_url(self.url).database
        offsets.migrate(self.url)

    def create_job_store(self):
        return self.url

    def execute(self, statement):
        with closing(sqlite3.connect(self.path, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()

    def copy_database(self, source, target):
        with closing(sqlite3.connect(source)) as origin, closing(sqlite3.connect(target)) as copy:
            origin.backup(copy)

    def create_backup(self):
        self.copy_database(self.path, f"{self.path}.backup")

    def restore_backup(self):
        self.copy_database(f"{self.path}.backup", self.path)


class GroupStore:
    """It has no tables and no backup."""

    def __init__(self, kafka):
        self.kafka = kafka

    def create_job_store(self):
        return f"kafka://{self.kafka.servers}/{unique('group')}"
