"""One mapping of client settings, checked once and translated for librdkafka and for Spark's Java client."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offsets.errors import ConfigError

KafkaArgument = str | Sequence[str] | Mapping[str, Any]

# Setting -> the values that keep the guarantee. Those with none belong to offsets alone.
_GUARDED = {
    "enable.auto.commit": ("false",),
    "auto.commit.enable": ("false",),
    "enable.auto.offset.store": ("false",),
    "auto.offset.reset": ("error", "none"),
    "isolation.level": ("read_committed",),
    "allow.auto.create.topics": ("false",),
    **dict.fromkeys(("group.id", "transactional.id", "enable.partition.eof", "default.topic.config"), ()),
    **dict.fromkeys(("key.deserializer", "value.deserializer", "interceptor.classes"), ()),
}
_GUARDED_READER_OPTIONS = {
    "failondataloss": ("true",),
    **dict.fromkeys(("assign", "subscribe", "subscribepattern", "includeheaders"), ()),
    **{
        f"{edge}{bound}": ()
        for edge in ("starting", "ending")
        for bound in ("offsets", "timestamp", "offsetsbytimestamp")
    },
    **dict.fromkeys(("maxoffsetspertrigger", "minoffsetspertrigger", "kafka.bootstrap.servers"), ()),
    **{f"kafka.{name}": allowed for name, allowed in _GUARDED.items()},
}
_ALIASES = {
    "metadata.broker.list": "bootstrap.servers",
    "sasl.mechanisms": "sasl.mechanism",
    "fetch.message.max.bytes": "max.partition.fetch.bytes",
    "fetch.max.wait.ms": "fetch.wait.max.ms",
    "receive.buffer.bytes": "socket.receive.buffer.bytes",
    "send.buffer.bytes": "socket.send.buffer.bytes",
    "max.request.size": "message.max.bytes",
    "ssl.truststore.certificates": "ssl.ca.pem",
    "ssl.keystore.certificate.chain": "ssl.certificate.pem",
    "ssl.keystore.key": "ssl.key.pem",
}
_JAVA_NAMES = {name: java for java, name in _ALIASES.items() if java.startswith(("ssl.", "fetch.max.wait"))}
_SHARED = re.compile(
    r"bootstrap\.servers|security\.protocol|client\.(id|rack)|sasl\.mechanism|sasl\.kerberos\.service\.name"
    r"|sasl\.oauthbearer\.token\.endpoint\.url|ssl\.key\.password|ssl\.keystore\.(location|password)"
    r"|fetch\.m(in|ax)\.bytes|max\.partition\.fetch\.bytes|(retry|reconnect)\.backoff(\.max)?\.ms"
    r"|connections\.max\.idle\.ms|metadata\.max\.age\.ms|check\.crcs"
)
_JAVA_ONLY = re.compile(
    r"sasl\.(jaas\.config|login\..*|client\..*)|ssl\.truststore\..*|ssl\.keystore\.type|max\.poll\.records"
    r"|ssl\.(enabled\.protocols|protocol|provider)|(request|default\.api)\.timeout\.ms|client\.dns\.lookup"
)
_CONNECTION = re.compile(r"kafka\.(bootstrap\.servers|security\.protocol|sasl\.|ssl\.)")
_SECRET = re.compile(r"password|secret|jaas|key\.pem|keystore\.key|oauthbearer\.config|passphrase")
_JAAS_OPTION = re.compile(r"""(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s;]+))""")
_JAAS_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}

_client_log = logging.getLogger("offsets.kafka")


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _without_guarded(argument: str, given: Mapping[str, Any], guarded: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in given.items():
        allowed = guarded.get(name.lower().removeprefix("topic."))
        if allowed is not None and _text(value).lower() not in allowed:
            choice = f" or set it to {allowed[0]}" if allowed else ""
            raise ConfigError(
                f"{argument} sets {name}, which would break the guarantee: offsets alone decides what is read "
                f"and committed (see topics=, start=, max_offsets= and on_data_loss=). Remove it{choice}."
            )
    return {name: value for name, value in given.items() if name.lower() not in guarded}


def connection_settings(reader_options: Mapping[str, str]) -> dict[str, str]:
    """Those options of a Spark source that say how to reach its cluster."""
    return {name: value for name, value in reader_options.items() if _CONNECTION.match(name)}


class KafkaSettings:
    def __init__(
        self,
        kafka: KafkaArgument,
        client_options: Mapping[str, Any] | None = None,
        reader_options: Mapping[str, Any] | None = None,
    ) -> None:
        given = kafka if isinstance(kafka, Mapping) else {"bootstrap.servers": kafka}
        named = {name.removeprefix("kafka."): value for name, value in given.items()}
        named = {_ALIASES.get(name, name): value for name, value in named.items()}
        self._given = _without_guarded("kafka", named, _GUARDED)
        self._client_options = _without_guarded(
            "client_options",
            client_options or {},
            {**_GUARDED, "bootstrap.servers": (), "metadata.broker.list": ()},
        )
        self.reader_options = _without_guarded("reader_options", reader_options or {}, _GUARDED_READER_OPTIONS)
        servers = self._given.get("bootstrap.servers")
        self.brokers = ",".join(servers) if isinstance(servers, list | tuple) else servers or ""
        if not isinstance(self.brokers, str) or not self.brokers.strip() or "@" in self.brokers:
            raise ConfigError(
                "kafka must be bootstrap servers such as 'localhost:9092', or a mapping with "
                "bootstrap.servers. Credentials go in sasl.username and sasl.password."
            )
        self._given["bootstrap.servers"] = self.brokers
        self._librdkafka = {**self._translate_for_librdkafka(), **self._client_options}

    def at(self, brokers: str) -> KafkaSettings:
        """The same settings, for other brokers of the cluster."""
        return KafkaSettings({**self._given, "bootstrap.servers": brokers}, self._client_options)

    def has_same_client(self, other: KafkaSettings) -> bool:
        """Whether both configure the same client, whichever brokers they bootstrap from."""
        return self._librdkafka | {"bootstrap.servers": ""} == other._librdkafka | {"bootstrap.servers": ""}

    def adds_nothing_to(self, other: KafkaSettings) -> bool:
        """Whether `other` has each of these settings, apart from the brokers."""
        return all(
            other._librdkafka.get(name) == value
            for name, value in self._librdkafka.items()
            if name != "bootstrap.servers"
        )

    def for_librdkafka(self, defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
        # Failures reach the user as errors of ours, and librdkafka would print each one again.
        quiet = {"log_level": 7 if "debug" in self._librdkafka else 2, "logger": _client_log}
        config: dict[str, Any] = {"client.id": "offsets", **quiet, **(defaults or {})}
        if "fetch.max.bytes" in config and str(largest := self._librdkafka.get("message.max.bytes")).isdigit():
            # librdkafka refuses a consumer that could not fetch such a message.
            config["fetch.max.bytes"] = max(config["fetch.max.bytes"], int(str(largest)))
        return config | self._librdkafka

    def for_spark(self) -> dict[str, str]:
        """Options for Spark's Kafka reader."""
        java = {
            _JAVA_NAMES.get(name, name): _text(value)
            for name, value in self._given.items()
            if name in _JAVA_NAMES or _SHARED.fullmatch(name) or _JAVA_ONLY.fullmatch(name)
        }
        for name in ("security.protocol", "sasl.mechanism"):
            if name in java:
                java[name] = java[name].upper()
        if self._librdkafka.get("ssl.endpoint.identification.algorithm") == "none":
            java["ssl.endpoint.identification.algorithm"] = ""
        if "sasl.username" in self._given:
            java.setdefault("sasl.jaas.config", self._jaas_config())
        self._add_pem(java)
        options = {f"kafka.{name}": value for name, value in java.items()}
        return options | {name: _text(value) for name, value in self.reader_options.items()}

    def scrub(self, text: str) -> str:
        """`text` without any secret of these settings."""
        settings = {**self._given, **self._librdkafka, **self.reader_options, "jaas": self._jaas_config()}
        found = {str(value) for name, value in settings.items() if _SECRET.search(name) and value}
        for secret in sorted(found, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text

    def _translate_for_librdkafka(self) -> dict[str, Any]:
        given = self._given
        config = {name: value for name, value in given.items() if not _JAVA_ONLY.fullmatch(name)}
        if config.get("ssl.endpoint.identification.algorithm") == "":
            config["ssl.endpoint.identification.algorithm"] = "none"
        if re.search(r"(Plain|Scram)LoginModule", jaas := given.get("sasl.jaas.config", "")):
            for name, *spellings in _JAAS_OPTION.findall(jaas):
                if name in ("username", "password"):
                    value = re.sub(r"\\(.)", lambda hit: _JAAS_ESCAPES.get(hit[1], hit[1]), "".join(spellings))
                    config.setdefault(f"sasl.{name}", value)
        supplied = {*config, *self._client_options}
        if "ssl.truststore.location" in given and not supplied & {"ssl.ca.location", "ssl.ca.pem"}:
            if self._store_type("truststore") != "PEM":
                raise ConfigError(
                    "librdkafka cannot read the JKS or PKCS#12 file in ssl.truststore.location. Export the CA "
                    "with `keytool -exportcert -rfc` and add that file as ssl.ca.location."
                )
            config["ssl.ca.location"] = given["ssl.truststore.location"]
        if "ssl.keystore.location" in given and self._store_type("keystore") != "PKCS12":
            location = config.pop("ssl.keystore.location")
            config.pop("ssl.keystore.password", None)
            if self._store_type("keystore") == "PEM":
                config |= {"ssl.certificate.location": location, "ssl.key.location": location}
            elif not supplied & {"ssl.key.location", "ssl.key.pem"}:
                raise ConfigError(
                    "librdkafka cannot read the JKS file in ssl.keystore.location. Add the same key in PEM "
                    "form as ssl.key.location, with ssl.certificate.location."
                )
        return {name: str(value) if isinstance(value, Path) else value for name, value in config.items()}

    def _store_type(self, store: str) -> str:
        usual = "JKS" if store == "truststore" or ".jks" in str(self._given[f"ssl.{store}.location"]) else "PKCS12"
        return str(self._given.get(f"ssl.{store}.type", usual)).upper()

    def _jaas_config(self) -> str:
        scram = str(self._given.get("sasl.mechanism")).upper().startswith("SCRAM")
        module = "scram.ScramLoginModule" if scram else "plain.PlainLoginModule"
        username, password = (
            re.sub(r'(["\\])', r"\\\1", str(self._given.get(f"sasl.{name}", ""))).replace("\n", "\\n")
            for name in ("username", "password")
        )
        return f'org.apache.kafka.common.security.{module} required username="{username}" password="{password}";'

    def _add_pem(self, java: dict[str, str]) -> None:
        """Certificates travel inline, so that no file has to be shipped to executors."""
        for item, store in (("ca", "truststore"), ("certificate", "keystore"), ("key", "keystore")):
            inline = _JAVA_NAMES[f"ssl.{item}.pem"]
            path = self._librdkafka.get(f"ssl.{item}.location")
            own_store = f"ssl.{store}.location" in self._given and self._store_type(store) != "PEM"
            if own_store or f"kafka.ssl.{store}.location" in self.reader_options:
                java.pop(inline, None)
                continue
            if path and Path(path).is_file():
                java.setdefault(inline, Path(path).read_text())
            if inline in java:
                java[f"ssl.{store}.type"] = "PEM"
                java.pop(f"ssl.{store}.location", None)
                java.pop(f"ssl.{store}.password", None)
        if re.search("BEGIN (RSA|EC) PRIVATE KEY", java.get("ssl.keystore.key", "")):
            raise ConfigError(
                "Spark's Kafka client needs the key of ssl.key.location in PKCS#8 form. "
                "Convert it with `openssl pkcs8 -topk8 -nocrypt -in OLD -out NEW`."
            )
