"""The ports that tests give to their servers."""

import socket

import pytest

from histo_platform_tests.processes import reserved_port


def test_a_reserved_port_is_kept_from_others_and_a_server_can_still_take_it():
    address = "127.0.0.1", reserved_port()
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(address)
    with socket.create_server(address), socket.create_connection(address) as client:
        assert client.getpeername() == address
