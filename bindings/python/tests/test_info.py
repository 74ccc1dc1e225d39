"""Addresses, schemes and live names."""

import os
import pickle

import pytest
from conftest import SCHEMES

import nearwire


def test_names_lists_each_live_owner_with_its_counts():
    assert nearwire.names() == []
    with nearwire.Receiver("shm://jobs") as rx, nearwire.Sender("shm://jobs") as tx:
        tx.send_batch([b"1", b"2", b"3"])
        rx.recv(30)
        with nearwire.Server("shm://sums"), nearwire.Publisher("shm://topic"):
            jobs, sums, topic = nearwire.names()
        assert (jobs.name, jobs.kind, jobs.pid, jobs.peers) == ("jobs", "channel", os.getpid(), 1)
        assert (sums.name, sums.kind, topic.kind) == ("sums", "server", "publisher")
        assert [rx.recv(30), rx.recv(30)] == [b"2", b"3"]
    assert nearwire.names() == []


def test_capabilities_say_what_a_scheme_does(scheme):
    can = nearwire.capabilities(scheme)
    assert can.name == scheme and list(nearwire.SCHEMES) == SCHEMES
    tx, _rx = nearwire.channel(scheme)
    try:
        tx.send(b"", fds=[2])
    except nearwire.Unsupported:
        assert not can.descriptors
    else:
        assert can.descriptors
    assert nearwire.capabilities(tx.address) == can


def test_an_address_is_checked_and_opens_an_end():
    address = nearwire.Address("shm://jobs").with_options(senders=2, max_message="1KiB", copy=True)
    assert address == "shm://jobs?senders=2&max_message=1KiB&copy=true"
    assert (address.scheme, address.name) == ("shm", "jobs")
    assert (address.expected_senders, address.message_limit) == (2, 1024)
    assert pickle.loads(pickle.dumps(address)).name == "jobs"
    assert nearwire.Receiver(address).address == address
    assert nearwire.Address("file:///a%20b").path == "/a b"
    assert "secret" not in repr(nearwire.Address("nats://ann:secret@127.0.0.1/subject"))
    with pytest.raises(nearwire.InvalidAddress, match="senders"):
        address.with_options(sender=2)
    with pytest.raises(nearwire.InvalidAddress, match="shm"):
        nearwire.capabilities("shn")
