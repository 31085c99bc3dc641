"""The guest's entry under sandbox-exec. Standard input is the channel, and output the proxy's listener."""

import os
import socket

from sandboxd.guest import main as guest


def main() -> None:
    channel, listener = os.dup(0), socket.socket(fileno=os.dup(1))
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    os.close(null)
    os.write(channel, b"\n")
    guest.serve(channel, channel, listener)
