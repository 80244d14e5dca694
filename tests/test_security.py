"""One `kafka` mapping serves both clients on a broker that demands TLS and a login. No secret gets out."""

import traceback

import pytest

import offsets
from offsets.kafka.settings import KafkaSettings
from tests.support.secure import JAAS_PASSWORD, PASSWORD, PASSWORD_STEM
from tests.support.world import cli

MODULES = {"PLAIN": "plain.PlainLoginModule", "SCRAM-SHA-512": "scram.ScramLoginModule"}


def librdkafka_login(kafka, secure, mechanism, password=PASSWORD):
    return {
        "bootstrap.servers": kafka.addresses["LOGIN"],
        "security.protocol": "sasl_ssl",
        "sasl.mechanisms": mechanism,
        "sasl.username": "shop",
        "sasl.password": password,
        "ssl.ca.location": secure.ca,
    }


def spark_login(kafka, secure, mechanism):
    module = f"org.apache.kafka.common.security.{MODULES[mechanism]}"
    return {
        "kafka.bootstrap.servers": kafka.addresses["LOGIN"],
        "kafka.security.protocol": "SASL_SSL",
        "kafka.sasl.mechanism": mechanism,
        "kafka.sasl.jaas.config": f"{module} required username='shop' password={JAAS_PASSWORD};",
        "kafka.ssl.truststore.type": "PEM",
        "kafka.ssl.truststore.location": str(secure.ca),
    }


def client_certificate(kafka, secure, _):
    return {
        "bootstrap.servers": kafka.addresses["MUTUAL"],
        "security.protocol": "SSL",
        "ssl.ca.location": secure.ca,
        "ssl.certificate.location": secure.certificate,
        "ssl.key.location": secure.key,
    }


def everything_stored(world):
    tables = ("jobs", "runs", "events", "batches")
    return str([world.sql(f"SELECT * FROM offsets_{table}") for table in tables])


@pytest.mark.core
@pytest.mark.parametrize("engine", ["connector"], indirect=True)
@pytest.mark.parametrize(
    ("spelling", "mechanism"),
    [*((each, name) for each in (librdkafka_login, spark_login) for name in MODULES), (client_certificate, None)],
)
def test_one_mapping_serves_both_clients(world, kafka, secure, spelling, mechanism):
    world.produce(3)
    world.run(kafka=spelling(kafka, secure, mechanism))
    world.assert_exactly_once()
    assert PASSWORD_STEM not in everything_stored(world)


@pytest.mark.parametrize("mechanism", MODULES)
def test_a_wrong_password_is_named_and_not_shown(plain, kafka, secure, mechanism, capfd):
    settings = librdkafka_login(kafka, secure, mechanism, "hunter2")
    with pytest.raises(offsets.ConfigError, match="refused the login") as raised:
        plain.run(kafka=settings)
    assert "hunter2" not in "".join([*traceback.format_exception(raised.value), *capfd.readouterr()])


@pytest.mark.parametrize("engine", ["connector"], indirect=True)
def test_a_login_that_only_spark_fails_shows_no_password(world, kafka, secure):
    world.produce(1)
    jaas = 'org.apache.kafka.common.security.plain.PlainLoginModule required username="shop" password="hunter2";'
    options = {"kafka.sasl.jaas.config": jaas, "fetchOffset.numRetries": 1}
    with pytest.raises(offsets.BatchError, match="Authentication failed") as raised:
        world.run(kafka=librdkafka_login(kafka, secure, "PLAIN"), reader_options=options)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + everything_stored(world)


def test_a_handlers_error_message_is_not_stored(plain):
    plain.produce(1)
    with pytest.raises(ValueError, match="hunter2"):
        plain.run(lambda batch: int("hunter2"))
    assert "hunter2" not in everything_stored(plain)


def test_show_takes_credentials_from_a_properties_file(plain, kafka, secure, tmp_path):
    plain.produce(2)
    login = spark_login(kafka, secure, "SCRAM-SHA-512")
    plain.run(kafka=login)
    lines = [f"{name.removeprefix('kafka.')} = {value}".replace("\\", "\\\\") for name, value in login.items()]
    (file := tmp_path / "client.properties").write_text(
        "\ufeff# ours\r\n" + "\r\n".join(lines).replace(" required", " \\\r\n  required")
    )
    assert "total lag 0" in cli("show", "--store", plain.url, "--command-config", file).stdout


def test_a_jks_truststore_names_the_key_to_supply(secure):
    settings = {"bootstrap.servers": "b:1", "ssl.truststore.location": "a.jks", "ssl.truststore.password": "x"}
    with pytest.raises(offsets.ConfigError, match=r"ssl\.ca\.location"):
        KafkaSettings(settings)
    both = KafkaSettings(settings | {"ssl.ca.location": secure.ca})
    assert both.for_spark() == {f"kafka.{name}": value for name, value in settings.items()}
    assert both.for_librdkafka()["ssl.ca.location"] == str(secure.ca)
