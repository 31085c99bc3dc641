"""Certificates for loopback, from authorities that the tests make up."""

import trustme


def issue(folder, name="tls"):
    """Write NAME.crt, NAME.key and NAME.ca, from a new authority. Returns their paths in that order."""
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1", "localhost")
    paths = [folder / f"{name}.{kind}" for kind in ("crt", "key", "ca")]
    blobs = (certificate.cert_chain_pems[0], certificate.private_key_pem, authority.cert_pem)
    for path, blob in zip(paths, blobs, strict=True):
        path.write_bytes(blob.bytes())
    return paths
