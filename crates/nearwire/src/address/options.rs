//! The options that ride in an address: their values, defaults and limits.

use std::ops::RangeInclusive;
use std::time::Duration;

use nearwire_wire::frame::Framing;
use nearwire_wire::units::{format_size, parse_duration, parse_size};
use rustix::fs::Mode;

use super::scheme::Scheme;

/// How a blocked call waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// On `shm`, on `file` and to a broker, spin while that pays. Otherwise sleep.
    #[default]
    Auto,
    /// Never sleep. This takes a whole CPU.
    Spin,
    /// Sleep at once.
    Sleep,
}

/// Where `shm` keeps its rings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// A memfd, sealed so that no peer can shrink it.
    #[default]
    Memfd,
    /// POSIX shared memory, which counts against the size of `/dev/shm`.
    Posix,
    /// An anonymous mapping. Only [`channel`](crate::channel) takes it.
    Anon,
}

pub(crate) const WAITS: [(&str, Wait); 3] =
    [("auto", Wait::Auto), ("spin", Wait::Spin), ("sleep", Wait::Sleep)];
pub(crate) const MEMORIES: [(&str, Memory); 3] =
    [("memfd", Memory::Memfd), ("posix", Memory::Posix), ("anon", Memory::Anon)];
/// The sizes that a ring in shared memory can have.
pub const CAPACITIES: RangeInclusive<usize> = 4 << 10..=1 << 30;
/// The ceiling of `max_message`.
pub const LARGEST_MESSAGE: usize = if usize::BITS < 64 { 1 << 30 } else { (64u64 << 30) as usize };
/// The ceiling of `depth` and `retain`.
pub(crate) const DEEPEST: usize = 65_536;
const FRAMINGS: [(&str, Framing); 3] =
    [("frames", Framing::Frames), ("lines", Framing::Lines), ("none", Framing::None)];
const SWITCHES: [(&str, bool); 5] =
    [("", true), ("true", true), ("false", false), ("1", true), ("0", false)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    pub scheme: Scheme,
    pub wait: Wait,
    pub max_message: usize,
    pub connect_timeout: Duration,
    pub capacity: usize,
    pub memory: Memory,
    pub copy: bool,
    pub framing: Framing,
    /// `None` unless it was given.
    pub mode: Option<Mode>,
    pub chunk: bool,
    pub keep: bool,
    pub shared: bool,
    pub sync: bool,
    pub depth: Option<usize>,
    /// Whether a subscriber that falls behind holds its publishers back. `None` unless it was given.
    pub block: Option<bool>,
    /// How many senders must have come and gone before a receiver is `Closed`.
    pub senders: Option<usize>,
    pub retain: usize,
    pub chosen_type: Option<libc::c_long>,
    pub tls: bool,
    pub reply_timeout: Duration,
    /// Whether an option was given that only makes sense through a broker.
    pub is_brokered: bool,
    /// Whether `max_message` was given.
    sized: bool,
}

impl Options {
    pub fn new(scheme: Scheme) -> Self {
        Self {
            scheme,
            wait: Wait::Auto,
            // Where the kernel or a file has a lower limit, that applies as well.
            max_message: scheme.capabilities().max_message.max(if scheme == Scheme::File {
                1 << 30
            } else {
                64 << 20
            }),
            connect_timeout: Duration::from_secs(5),
            capacity: if scheme == Scheme::File { 16 << 20 } else { 128 << 10 },
            memory: Memory::Memfd,
            copy: false,
            framing: Framing::Frames,
            mode: None,
            chunk: false,
            keep: false,
            shared: false,
            sync: false,
            depth: None,
            block: None,
            senders: None,
            retain: 0,
            chosen_type: None,
            tls: false,
            reply_timeout: Duration::from_secs(30),
            is_brokered: false,
            sized: false,
        }
    }

    /// The permissions of what this end creates.
    pub fn permissions(&self) -> Mode {
        self.mode.unwrap_or(Mode::RUSR | Mode::WUSR)
    }

    /// The size of record that the kernel should be asked for, if not its default.
    pub fn record_size(&self) -> Option<usize> {
        (self.sized && !self.chunk).then_some(self.max_message)
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "wait" => {
                self.wait = choose(value, &WAITS)?;
                if self.wait == Wait::Spin && self.scheme == Scheme::Nats {
                    return Err("an end on nats always sleeps".into());
                }
            }
            "max_message" => {
                (self.max_message, self.sized) = (size(value, 0..=LARGEST_MESSAGE)?, true)
            }
            "connect_timeout" => self.connect_timeout = parse_duration(value)?,
            "capacity" => {
                let bytes = size(
                    value,
                    1..=if self.scheme == Scheme::File {
                        LARGEST_MESSAGE
                    } else {
                        *CAPACITIES.end()
                    },
                )?;
                self.capacity = bytes.next_power_of_two().max(*CAPACITIES.start());
            }
            "memory" => self.memory = choose(value, &MEMORIES)?,
            "copy" => self.copy = choose(value, &SWITCHES)?,
            "framing" => self.framing = choose(value, &FRAMINGS)?,
            "mode" => {
                let bits = u32::from_str_radix(value.trim_start_matches("0o"), 8)
                    .ok()
                    .filter(|&bits| bits <= 0o777);
                let bits = bits.ok_or(format!("{value:?} is not a mode such as 600 or 660"))?;
                self.mode = Some(Mode::from_raw_mode(bits));
            }
            "chunk" => self.chunk = choose(value, &SWITCHES)?,
            "keep" => self.keep = choose(value, &SWITCHES)?,
            "shared" => self.shared = choose(value, &SWITCHES)?,
            "sync" => self.sync = choose(value, &SWITCHES)?,
            "depth" => self.depth = Some(number(value, DEEPEST)?),
            "overflow" => self.block = Some(choose(value, &[("drop", false), ("block", true)])?),
            "senders" => self.senders = Some(number(value, u32::MAX as usize)?),
            "retain" => self.retain = if value == "0" { 0 } else { number(value, DEEPEST)? },
            "type" => self.chosen_type = Some(number(value, libc::c_long::MAX as usize)? as _),
            "reply_timeout" => self.reply_timeout = parse_duration(value)?,
            "tls" => (self.tls, self.is_brokered) = (choose(value, &SWITCHES)?, true),
            "ca" => (self.tls, self.is_brokered) = (true, true),
            // Their text stays in the address.
            "queue" | "auth" => self.is_brokered = true,
            _ => return Err("there is no such option".into()),
        }
        Ok(())
    }
}

fn choose<T: Copy>(value: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
    chosen.map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|c| c.0).filter(|name| !name.is_empty()).collect();
        format!("{value:?} is not one of {}", names.join(", "))
    })
}

fn number(value: &str, most: usize) -> Result<usize, String> {
    let number = value.parse().ok().filter(|number| (1..=most).contains(number));
    number.ok_or_else(|| format!("{value:?} is not a number from 1 to {most}"))
}

fn size(value: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    Some(parse_size(value)?).filter(|bytes| range.contains(bytes)).ok_or_else(|| {
        let (least, most) = (format_size(*range.start()), format_size(*range.end()));
        format!("{value:?} is not between {least} and {most}")
    })
}
