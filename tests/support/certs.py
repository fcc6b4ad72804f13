"""A throwaway certificate authority."""

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


class Authority:
    def __init__(self, folder: Path):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.bundle = folder, folder / "ca.pem"
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._sign(self.bundle, "Ferry test CA", self._key, x509.BasicConstraints(ca=True, path_length=None))

    def issue(self, common_name: str, *hosts: str, address: str = "127.0.0.1") -> tuple[Path, Path]:
        """A certificate and its key, valid for the address and for these host names."""
        key = ec.generate_private_key(ec.SECP256R1())
        certificate_file, key_file = self.folder / f"{common_name}.crt", self.folder / f"{common_name}.key"
        names = [x509.IPAddress(ipaddress.ip_address(address)), *map(x509.DNSName, hosts)]
        self._sign(certificate_file, common_name, key, x509.SubjectAlternativeName(names))
        pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        key_file.write_bytes(key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
        return certificate_file, key_file

    def _sign(self, path: Path, subject: str, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> None:
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            _name("Ferry test CA"), _name(subject), key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        critical = isinstance(extension, x509.BasicConstraints)
        certificate = builder.add_extension(extension, critical).sign(self._key, hashes.SHA256())
        path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
