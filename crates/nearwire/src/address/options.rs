//! Parses the options of an address, such as `?depth=5`, and holds their defaults and limits.
//!
//! A new option needs a field and an arm in `Options::set`, and its name in the row of each scheme
//! that takes it. If it suits only some patterns, `Pattern::uses` says which.

use std::ops::RangeInclusive;
use std::time::Duration;

use nearwire_wire::frame::Framing;
use nearwire_wire::units::{format_size, parse_duration, parse_size};
use nearwire_wire::work::MAX_PREFETCH;
use rustix::fs::Mode;

use super::scheme::Scheme;
use super::suggest::suggest;
use crate::error::{Error, Result};

/// The options that every scheme has.
pub const COMMON_OPTIONS: [&str; 5] = ["wait", "max_message", "schema", "stamp", "trust"];
/// The longest name of a schema, in bytes.
pub const LONGEST_SCHEMA: usize = 128;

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
    /// An anonymous mapping. Only [`channel`](crate::channel()) takes it.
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
    /// The bytes that an end on `shm` takes when it opens, and keeps. 0 unless it was given.
    pub reserve: usize,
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
    /// On `sysv`, the message type that the option `type` chose to take.
    pub chosen_type: Option<libc::c_long>,
    pub tls: bool,
    /// Whether TLS starts before a NATS server has said anything.
    pub tls_first: bool,
    pub reply_timeout: Duration,
    /// How many requests a broker's worker takes at once. `None` unless it was given.
    pub prefetch: Option<u16>,
    pub stamp: bool,
    pub trust: bool,
    has_schema: bool,
    /// Whether an option was given that only makes sense through a broker.
    pub is_brokered: bool,
    is_max_message_given: bool,
}

impl Options {
    /// Parses what follows an address's `?`. Errors quote only what `redacted` shows.
    pub fn parse(scheme: Scheme, query: &str, redacted: &str) -> Result<Self> {
        let known = [&COMMON_OPTIONS, scheme.capabilities().options].concat();
        let mut options = Self::new(scheme);
        for (key, value) in pairs(query) {
            let Some(name) = known.iter().find(|name| name.eq_ignore_ascii_case(key)) else {
                // What looks like an option may be the rest of a password with a question mark.
                let key = if redacted.contains(key) { key } else { "***" };
                let cause = format!("{} has no option {key:?}", scheme.capabilities().name);
                return Err(Error::invalid_address(cause).remedy(suggest(key, &known)));
            };
            let refuse = |why| Error::invalid_address(format!("option {name}: {why}"));
            options.set(name, value).map_err(refuse)?;
        }
        options.tls |= options.tls_first;
        if options.framing != Framing::Frames && (options.stamp || options.has_schema) {
            let error = Error::invalid_address("only frames can carry a ?stamp or a ?schema");
            return Err(error.remedy("drop ?framing, or that option"));
        }
        if scheme == Scheme::Shm && options.prefetch.is_some() && !options.is_brokered {
            let error = Error::invalid_address("the option prefetch is only for a broker's queue");
            return Err(error.remedy("drop it, or name the queue with ?queue=NAME"));
        }
        if options.shared && options.is_brokered {
            let error = Error::invalid_address("a broker's queue is always shared");
            return Err(error.remedy("drop ?shared"));
        }
        Ok(options)
    }

    /// The defaults.
    pub fn new(scheme: Scheme) -> Self {
        // Where the kernel or a file has a lower limit, that applies as well.
        let max_message = match scheme {
            Scheme::Shm | Scheme::File => 1 << 30,
            _ => 64 << 20,
        };
        Self {
            scheme,
            wait: Wait::Auto,
            max_message,
            connect_timeout: Duration::from_secs(5),
            capacity: if scheme == Scheme::File { 16 << 20 } else { 128 << 10 },
            reserve: 0,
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
            tls_first: false,
            reply_timeout: Duration::from_secs(30),
            prefetch: None,
            stamp: false,
            trust: false,
            has_schema: false,
            is_brokered: false,
            is_max_message_given: false,
        }
    }

    /// The permissions of what this end creates.
    pub fn permissions(&self) -> Mode {
        self.mode.unwrap_or(Mode::RUSR | Mode::WUSR)
    }

    /// The size of record that the kernel should be asked for, if not its default.
    pub fn record_size(&self) -> Option<usize> {
        (self.is_max_message_given && !self.chunk).then_some(self.max_message)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "wait" => {
                self.wait = choose(value, &WAITS)?;
                if self.wait == Wait::Spin && self.scheme == Scheme::Nats {
                    return Err("an end on nats always sleeps".into());
                }
            }
            "max_message" => {
                self.max_message = size(value, 0..=LARGEST_MESSAGE)?;
                self.is_max_message_given = true;
            }
            "connect_timeout" => self.connect_timeout = parse_duration(value)?,
            "capacity" => {
                let is_file = self.scheme == Scheme::File;
                let most = if is_file { LARGEST_MESSAGE } else { *CAPACITIES.end() };
                let bytes = size(value, 1..=most)?;
                self.capacity = bytes.next_power_of_two().max(*CAPACITIES.start());
            }
            "reserve" => self.reserve = size(value, 0..=LARGEST_MESSAGE)?,
            "memory" => self.memory = choose(value, &MEMORIES)?,
            "copy" => self.copy = choose(value, &SWITCHES)?,
            "framing" => self.framing = choose(value, &FRAMINGS)?,
            "mode" => self.mode = Some(mode(value)?),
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
            "prefetch" => self.prefetch = Some(number(value, MAX_PREFETCH.into())? as u16),
            "stamp" => self.stamp = choose(value, &SWITCHES)?,
            "trust" => self.trust = choose(value, &SWITCHES)?,
            "schema" => {
                let is_odd = |c: char| c.is_whitespace() || c.is_control();
                if value.is_empty() || value.len() > LONGEST_SCHEMA || value.contains(is_odd) {
                    return Err(format!("a name has 1 to {LONGEST_SCHEMA} bytes, and no spaces"));
                }
                self.has_schema = true;
            }
            "tls" => (self.tls, self.is_brokered) = (choose(value, &SWITCHES)?, true),
            "tls_first" => self.tls_first = choose(value, &SWITCHES)?,
            "key" | "creds" | "nkey" if super::redact::is_key(value) => {
                return Err("it takes the path of a file, and not the key itself".into());
            }
            // The transport reads the values of the rest with `Address::option`.
            "ca" | "cert" | "key" => (self.tls, self.is_brokered) = (true, true),
            "creds" | "nkey" | "inbox" => {}
            "queue" | "auth" => self.is_brokered = true,
            _ => return Err("there is no such option".into()),
        }
        Ok(())
    }
}

/// The keys and values in `a=1&b`. A bare key has an empty value.
pub(super) fn pairs(query: &str) -> impl DoubleEndedIterator<Item = (&str, &str)> {
    let pairs = query.split('&').filter(|pair| !pair.is_empty());
    pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")))
}

fn mode(value: &str) -> Result<Mode, String> {
    match u32::from_str_radix(value.trim_start_matches("0o"), 8) {
        Ok(bits) if bits <= 0o777 => Ok(Mode::from_raw_mode(bits)),
        _ => Err(format!("{value:?} is not a mode such as 600 or 660")),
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
