//! What an address is used for, and which of its scheme's options mean something there.

use super::scheme::Scheme;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// `Sender::open` and `Receiver::open`.
    Channel,
    /// `listen` and `connect`.
    Connection,
    /// `channel` and `spawn`.
    Unnamed,
    Topic,
    Service,
}

impl Pattern {
    /// Whether `option` has an effect at either end. One address serves both, so each end accepts
    /// the options of the other.
    pub fn uses(self, option: &str, scheme: Scheme) -> bool {
        use Pattern::{Channel, Service, Topic, Unnamed};
        match option {
            "senders" => self == Channel,
            "depth" if scheme == Scheme::Mq => true,
            "depth" | "overflow" | "retain" => self == Topic,
            "queue" | "auth" | "reply_timeout" => self == Service,
            "tls" | "ca" => self == Service || scheme == Scheme::Nats,
            "capacity" => self != Topic,
            "connect_timeout" if self == Topic => scheme == Scheme::Nats,
            "connect_timeout" | "keep" | "shared" => self != Unnamed,
            "mode" => self != Unnamed && self != Service,
            "framing" => self != Service,
            _ => true,
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Channel => "a channel",
            Self::Connection => "listen and connect",
            Self::Unnamed => "a channel without a name",
            Self::Topic => "a topic",
            Self::Service => "a service",
        }
    }
}
