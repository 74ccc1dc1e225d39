"""Takes one message on a plain socket, and sends it in capitals to another.

Usage: sockets.py SCHEME FRAMING OWN_NAME PEER_NAME
"""

import socket
import struct
import sys

scheme, framing, own, peer = sys.argv[1:]
family = socket.AF_INET if scheme in ("tcp", "udp") else socket.AF_UNIX
kinds = {"seqpacket": socket.SOCK_SEQPACKET, "dgram": socket.SOCK_DGRAM, "udp": socket.SOCK_DGRAM}
kind = kinds.get(scheme, socket.SOCK_STREAM)


def place(name):
    host, _, port = name.rpartition(":")
    return (host, int(port)) if family == socket.AF_INET else name


inbound = socket.socket(family, kind)
inbound.bind(place(own))
if kind != socket.SOCK_DGRAM:
    inbound.listen()
print("said: listening", flush=True)
if kind != socket.SOCK_DGRAM:
    inbound, _ = inbound.accept()

if kind != socket.SOCK_STREAM:
    answer = inbound.recv(65536).upper()
else:
    data = inbound.makefile("rb").read()
    answer = data.upper()
    if framing == "frames":
        mark, length, tag = struct.unpack(">BHB", data[:4])
        assert (mark, length, tag) == (254, len(data) - 4, 0)
        answer = struct.pack(">BHB", 254, length, 0) + data[4:].upper()
    elif framing == "lines":
        assert data.endswith(b"\n")
        answer = answer[:-1] + b"\r\n"

with socket.socket(family, kind) as outbound:
    outbound.connect(place(peer))
    outbound.sendall(answer)
