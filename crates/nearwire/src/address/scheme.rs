//! The schemes, and the table of what each can do.

/// A kernel mechanism: the first part of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scheme {
    /// `shm://name`: rings in shared memory.
    Shm,
    /// `file:///path`: a ring in a mapped file, which outlives both ends.
    File,
    /// `pipe`: an unnamed pipe.
    Pipe,
    /// `fifo:///path`: a named pipe.
    Fifo,
    /// `unix:///path` or `unix://@name`: a Unix stream socket.
    Unix,
    /// `tcp://host:port`.
    Tcp,
    /// `seqpacket:///path` or `seqpacket://@name`: a Unix socket with connections and records.
    Seqpacket,
    /// `dgram:///path` or `dgram://@name`: a Unix datagram socket.
    Dgram,
    /// `udp://host:port`.
    Udp,
    /// `mq:///name`: a POSIX message queue.
    Mq,
    /// `sysv://key`: a System V message queue.
    Sysv,
    /// `nats://host:port/subject`: topics and services on NATS. It has no channels.
    Nats,
}

/// What a [`Scheme`] can do with its default options.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Capabilities {
    /// How the scheme is written in an address.
    pub name: &'static str,
    /// The options that its addresses take, besides those that every scheme has.
    pub options: &'static [&'static str],
    /// The longest message in bytes, with the kernel's usual settings.
    /// [`Sender::max_message`](crate::Sender::max_message) gives the real limit.
    pub max_message: usize,
    /// Whether [`Receiver::open`](crate::Receiver::open) works.
    pub named: bool,
    /// Whether [`listen`](crate::listen) and [`connect`](crate::connect) work.
    pub duplex: bool,
    /// Whether each sender's messages all arrive, in order, and a full channel holds it back.
    pub reliable: bool,
    /// Whether messages carry a tag.
    pub tags: bool,
    /// Whether a higher tag overtakes a lower one.
    pub priorities: bool,
    /// Whether several senders can use one name at once.
    pub many_senders: bool,
    /// Whether several receivers can share one name. Each message goes to one of them.
    pub many_receivers: bool,
    /// Whether the kernel object can be waited on with `poll`.
    pub pollable: bool,
    /// Whether descriptors can travel with a message.
    pub descriptors: bool,
    /// Whether queued messages can outlive both ends.
    pub persistent: bool,
    /// Whether file permissions decide who may use a name.
    pub permissions: bool,
    /// Whether it reaches other machines.
    pub network: bool,
    /// Whether a receiver learns that its senders have gone.
    pub tells_close: bool,
    /// Whether a peer's death always differs from its close.
    pub tells_death: bool,
}

impl Scheme {
    /// Every scheme that has channels.
    pub const ALL: &[Self] = &[
        Self::Shm,
        Self::File,
        Self::Pipe,
        Self::Fifo,
        Self::Unix,
        Self::Tcp,
        Self::Seqpacket,
        Self::Dgram,
        Self::Udp,
        Self::Mq,
        Self::Sysv,
    ];

    /// Every scheme, with or without channels.
    pub(crate) fn known() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().chain([Self::Nats])
    }

    /// What this scheme can do.
    pub const fn capabilities(self) -> Capabilities {
        const UNIX: Capabilities = Capabilities {
            name: "unix",
            options: &[
                "connect_timeout",
                "mode",
                "framing",
                "senders",
                "queue",
                "auth",
                "prefetch",
            ],
            max_message: 64 << 20,
            named: true,
            duplex: true,
            reliable: true,
            tags: true,
            priorities: false,
            many_senders: true,
            many_receivers: false,
            pollable: true,
            descriptors: true,
            persistent: false,
            permissions: true,
            network: false,
            tells_close: true,
            tells_death: false,
        };
        const FIFO: Capabilities = Capabilities {
            name: "fifo",
            options: &["connect_timeout", "mode", "framing", "shared", "keep"],
            duplex: false,
            many_senders: false,
            descriptors: false,
            ..UNIX
        };
        const SEQPACKET: Capabilities = Capabilities {
            name: "seqpacket",
            options: &["connect_timeout", "mode", "chunk", "senders"],
            max_message: 212_960,
            tags: false,
            ..UNIX
        };
        const DGRAM: Capabilities = Capabilities {
            name: "dgram",
            options: &["connect_timeout", "mode", "chunk"],
            duplex: false,
            tells_close: false,
            ..SEQPACKET
        };
        const SYSV: Capabilities = Capabilities {
            name: "sysv",
            options: &["connect_timeout", "mode", "chunk", "keep", "type"],
            max_message: 8192,
            tags: true,
            many_receivers: true,
            pollable: false,
            descriptors: false,
            persistent: true,
            ..DGRAM
        };
        match self {
            Self::Shm => Capabilities {
                name: "shm",
                options: &[
                    "connect_timeout",
                    "capacity",
                    "reserve",
                    "memory",
                    "copy",
                    "senders",
                    "depth",
                    "overflow",
                    "retain",
                    "shared",
                    "queue",
                    "auth",
                    "prefetch",
                ],
                max_message: 1 << 30,
                tells_death: true,
                ..UNIX
            },
            Self::File => Capabilities {
                name: "file",
                options: &["mode", "capacity", "sync"],
                max_message: (16 << 20) - 9,
                many_receivers: false,
                ..SYSV
            },
            Self::Pipe => Capabilities {
                name: "pipe",
                options: &["framing"],
                named: false,
                permissions: false,
                ..FIFO
            },
            Self::Fifo => FIFO,
            Self::Unix => UNIX,
            Self::Tcp => Capabilities {
                name: "tcp",
                options: &[
                    "connect_timeout",
                    "framing",
                    "senders",
                    "queue",
                    "prefetch",
                    "tls",
                    "ca",
                ],
                descriptors: false,
                permissions: false,
                network: true,
                ..UNIX
            },
            Self::Seqpacket => SEQPACKET,
            Self::Dgram => DGRAM,
            Self::Udp => Capabilities {
                name: "udp",
                options: &[],
                max_message: 65_507,
                reliable: false,
                descriptors: false,
                permissions: false,
                network: true,
                ..DGRAM
            },
            Self::Mq => Capabilities {
                name: "mq",
                options: &["connect_timeout", "mode", "chunk", "keep", "depth"],
                priorities: true,
                pollable: true,
                ..SYSV
            },
            Self::Sysv => SYSV,
            Self::Nats => Capabilities {
                name: "nats",
                options: &[
                    "connect_timeout",
                    "reply_timeout",
                    "depth",
                    "overflow",
                    "chunk",
                    "queue",
                    "tls",
                    "tls_first",
                    "ca",
                    "cert",
                    "key",
                    "creds",
                    "nkey",
                    "inbox",
                ],
                max_message: 1 << 20,
                named: false,
                reliable: false,
                many_receivers: true,
                pollable: false,
                descriptors: false,
                permissions: false,
                network: true,
                tags: true,
                ..DGRAM
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_this_table() {
        let rows = Scheme::known().map(|scheme| {
            let can = scheme.capabilities();
            let flags = [
                can.named,
                can.duplex,
                can.reliable,
                can.tags,
                can.priorities,
                can.many_senders,
                can.many_receivers,
                can.pollable,
                can.descriptors,
                can.persistent,
                can.permissions,
                can.network,
                can.tells_close,
                can.tells_death,
            ];
            let size = nearwire_wire::units::format_size(can.max_message);
            format!(
                "| `{}` | {size} | {} |\n",
                can.name,
                flags.map(|flag| if flag { "yes" } else { "-" }).join(" | ")
            )
        });
        let table: String = rows.collect();
        assert!(
            include_str!("../../../../docs/schemes.md").contains(&table),
            "docs/schemes.md needs:\n{table}"
        );
    }
}
