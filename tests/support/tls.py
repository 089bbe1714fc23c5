"""A certificate for mock servers on 127.0.0.1."""

import shutil
import ssl
import subprocess

import pytest


def self_signed(pem):
    """Writes the certificate and its key to `pem`, and returns a server's context."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command to make a certificate")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    return context
