"""Results that a library below its lower bound in pyproject.toml gets wrong."""

from decimal import Decimal

import pyarrow as pa


def test_a_small_decimal_lands_unchanged(plain):
    """pgpq 0.11 stores 0.5."""
    plain.sql("CREATE TABLE rates (rate numeric(18, 8))")
    plain.send([b'{"rate": 0.00005}'])
    plain.run(lambda batch: batch.append(batch.json(pa.schema([("rate", pa.decimal128(18, 8))])), "rates"))
    assert plain.sql("SELECT rate FROM rates") == [(Decimal("0.00005"),)]
