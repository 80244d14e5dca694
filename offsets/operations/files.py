"""Reads the small text files that operators hand to commands."""

from __future__ import annotations

from pathlib import Path

from offsets.errors import ConfigError

MOST_BYTES = 8 << 20


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise ConfigError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB. Is it the right file?")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_properties(path: Path) -> dict[str, str]:
    import javaproperties

    try:
        # Kafka's clients trim values too.
        return {name: value.strip() for name, value in javaproperties.loads(read_text(path)).items()}
    except javaproperties.InvalidUEscapeError:
        raise ConfigError(f"{path} has a bad \\u escape. In a properties file, write a backslash twice.") from None
