"""What the library says of addresses, schemes and live names."""

from typing import Literal, NamedTuple, Self

from . import _native

SCHEMES: tuple[str, ...] = tuple(_native._schemes())
"""Every scheme that has channels."""


class Address(str):
    """An address that has been checked. It is a `str`, so every call that opens an end takes it."""

    scheme: str
    name: str
    """What stands between `://` and `?`."""
    path: str
    """The name, percent-decoded, for the schemes whose names are paths."""
    expected_senders: int | None
    """How many senders a receiver waits for before it is `Closed`, if `?senders` says so."""
    message_limit: int
    """The longest message that this address allows, in bytes. The kernel may allow less."""
    schema: str | None
    """The name that `?schema` gives to what the messages hold."""
    redacted: str
    """The address without its credentials, for a log."""

    def __new__(cls, text: str) -> Self:
        parts = _native._parse_address(text)
        address = super().__new__(cls, parts.pop("text"))
        vars(address).update(parts)
        return address

    def with_options(self, **options: str | int) -> Self:
        """This address with more options, as in `with_options(depth=5, connect_timeout="2s")`."""
        text: str = self
        for option, value in options.items():
            word = str(value).lower() if isinstance(value, bool) else str(value)
            text = _native._with_option(text, option, word)
        return type(self)(text)

    def __repr__(self) -> str:
        return f"nearwire.Address({self.redacted!r})"


class Capabilities(NamedTuple):
    """What a scheme can do with its default options."""

    name: str
    options: tuple[str, ...]
    """The options that its addresses take, besides `wait` and `max_message`."""
    max_message: int
    """The longest message in bytes, with the kernel's usual settings."""
    named: bool
    """Whether `Receiver(address)` works."""
    duplex: bool
    """Whether `listen` and `connect` work."""
    reliable: bool
    """Whether each sender's messages all arrive, in order, and a full channel holds it back."""
    tags: bool
    priorities: bool
    """Whether a higher tag overtakes a lower one."""
    many_senders: bool
    many_receivers: bool
    pollable: bool
    """Whether the kernel object can be waited on with `poll`."""
    descriptors: bool
    """Whether descriptors can travel with a message."""
    persistent: bool
    """Whether queued messages can outlive both ends."""
    permissions: bool
    """Whether file permissions decide who may use a name."""
    network: bool
    tells_close: bool
    """Whether a receiver learns that its senders have gone."""
    tells_death: bool
    """Whether a peer's death always differs from its close."""


def capabilities(scheme: str) -> Capabilities:
    """What a scheme can do. It takes the scheme's name, or any address."""
    return Capabilities(**_native._capabilities(scheme))


class Status(NamedTuple):
    """One owner of a name, or one participant of a topic.

    A count is `None` if its process is another user's, or in another container.
    """

    name: str
    """What follows `shm://`."""
    kind: Literal["channel", "server", "publisher", "subscriber"]
    id: int
    """Tells it from every other, and from an earlier owner of the name."""
    pid: int | None
    peers: int | None
    """Its senders, clients, subscribers or publishers."""
    messages: int | None
    """The messages that it has received or published."""
    backlog: int | None
    """The messages that wait for it. For a publisher, those of the subscriber furthest behind.
    `None` for a server with `?shared`."""
    drops: int | None
    """The messages that it has missed. For a publisher, those of its present subscribers."""


def names() -> list[Status]:
    """Lists the live names on shm://, sorted. It disturbs nobody, and shows stopped processes."""
    return [Status(**fields) for fields in _native._names()]
