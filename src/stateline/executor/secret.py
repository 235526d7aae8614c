"""The run's secret, which closes the engine's TCP sockets to all but its own ranks.

It is a private key for ZeroMQ's CURVE, which both ends use. So each proves itself to the other,
and what they send is encrypted.
"""

import hmac

import zmq
from zmq.utils import z85

# A rank gets it from its environment, which other users can't read, unlike its command line.
SECRET_VARIABLE = "STATELINE_RANK_SECRET"
ZAP_ADDRESS = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether to admit a peer


def require_secret(socket: zmq.Socket, secret: str) -> None:
    """Call this before binding. The socket's context must answer at `ZAP_ADDRESS`."""
    socket.curve_secretkey = secret.encode()
    socket.curve_server = True


def present_secret(socket: zmq.Socket, secret: str) -> None:
    """Call this before connecting."""
    socket.curve_secretkey = secret.encode()
    socket.curve_publickey = socket.curve_serverkey = zmq.curve_public(secret.encode())


def authenticate(secret: str, request: list[bytes]) -> list[bytes]:
    """Answer a ZAP request. Only a peer that has proved that it holds the secret is admitted."""
    version, request_id, *_, public_key = request
    known = hmac.compare_digest(public_key, z85.decode(zmq.curve_public(secret.encode())))
    return [version, request_id, b"200" if known else b"400", b"", b"", b""]
