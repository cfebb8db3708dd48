"""Certificates that the tests make."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def issue(folder, file, name, signer=None, days=1, hosts=()):
    """Writes FILE.pem and FILE.key, and returns the name and the key. Without a signer it is a CA."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer, signing = signer or (subject, key)
    period = now - datetime.timedelta(2), now + datetime.timedelta(days)
    made = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *period)
    made = made.add_extension(x509.BasicConstraints(not signer, None), True)
    addresses = [x509.IPAddress(ipaddress.ip_address(host)) for host in ("127.0.0.1", *hosts)]
    made = made.add_extension(x509.SubjectAlternativeName(addresses), False)
    (folder / f"{file}.pem").write_bytes(made.sign(signing, hashes.SHA256()).public_bytes(Encoding.PEM))
    (folder / f"{file}.key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    (folder / f"{file}.key").chmod(0o600)
    return subject, key
