"""Broker listeners that demand TLS, client certificates and passwords."""

import trustme
from confluent_kafka.admin import ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion
from cryptography.hazmat.primitives import serialization

# The part that no escaping changes. It is long, so that no random id holds it by chance.
PASSWORD_STEM = "opensesame"
PASSWORD = PASSWORD_STEM + "\"cr\\et; it's"
JAAS_PASSWORD = rf'''"{PASSWORD_STEM}\"cr\\et; it's"'''


def pkcs8(certificate):
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


class SecureListeners:
    def __init__(self, folder):
        authority = trustme.CA()
        server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.example")
        self.ca, self.certificate, self.key = folder / "ca.pem", folder / "client.pem", folder / "client.key"
        self.ca.write_bytes(authority.cert_pem.bytes())
        self.certificate.write_bytes(client.cert_chain_pems[0].bytes())
        self.key.write_bytes(pkcs8(client))
        (folder / "server.pem").write_bytes(pkcs8(server) + server.cert_chain_pems[0].bytes())
        modules = "org.apache.kafka.common.security"
        users = f"user_shop={JAAS_PASSWORD}".replace("\\", "\\\\")
        self.listeners = {"LOGIN": "SASL_SSL", "MUTUAL": "SSL"}
        self.settings = {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": folder / "server.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.ca,
            "listener.name.mutual.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
            "listener.name.login.plain.sasl.jaas.config": f"{modules}.plain.PlainLoginModule required {users};",
            "listener.name.login.scram-sha-512.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required;",
        }

    def add_scram_user(self, broker):
        mechanism = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
        user = UserScramCredentialUpsertion("shop", mechanism, PASSWORD.encode())
        broker.admin.alter_user_scram_credentials([user])["shop"].result()
