import socket

import pytest

from sidestep.lab.processes import free_port


def test_a_free_port_is_held_for_a_server_and_refuses_connections_meanwhile():
    address = ("127.0.0.1", free_port())
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(address)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    with socket.create_server(address) as server:
        assert server.getsockname() == address
