"""Reads the `--ssl-*` flags."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from stateline.entrypoints.server.server_args import HttpArgs
from stateline.errors import InvalidArgumentError


def tls_context(args: HttpArgs) -> ssl.SSLContext | None:
    """Return the server's TLS settings, or None if it speaks plain HTTP."""
    if args.ssl_certfile is None:
        if args.ssl_keyfile or args.ssl_ca_certs or args.ssl_cert_reqs or args.ssl_ciphers:
            raise InvalidArgumentError("The other --ssl flags need --ssl-certfile too.")
        return None
    if args.ssl_cert_reqs and not args.ssl_ca_certs:
        raise InvalidArgumentError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients with.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(args.ssl_cert_reqs)
    with _blaming("--ssl-certfile and --ssl-keyfile", "a certificate and its unencrypted key"):
        # Without a password, OpenSSL would ask the terminal for one.
        context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile, password="")
    if args.ssl_ca_certs:
        with _blaming("--ssl-ca-certs", "a file of certificates"):
            context.load_verify_locations(args.ssl_ca_certs)
    if args.ssl_ciphers:
        with _blaming("--ssl-ciphers", "a list of OpenSSL's ciphers"):
            context.set_ciphers(args.ssl_ciphers)
    return context


@contextmanager
def _blaming(flags: str, expected: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidArgumentError(f"{flags} must be {expected}: {error}.") from None
