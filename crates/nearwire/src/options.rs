//! The options that ride in an address: their values, defaults and limits.

use std::ops::RangeInclusive;
use std::time::Duration;

use nearwire_wire::units::{format_size, parse_duration, parse_size};

use crate::Scheme;
use crate::shm::layout::{CAPACITIES, LARGEST_MESSAGE};

/// How a blocked call waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// Spin while that pays, otherwise sleep. On byte streams, always sleep.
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
const SWITCHES: [(&str, bool); 5] =
    [("", true), ("true", true), ("false", false), ("1", true), ("0", false)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Options {
    pub wait: Wait,
    pub max_message: usize,
    pub connect_timeout: Duration,
    pub capacity: usize,
    pub memory: Memory,
    pub copy: bool,
}

impl Options {
    pub fn new(scheme: Scheme) -> Self {
        Self {
            wait: Wait::Auto,
            max_message: scheme.capabilities().max_message,
            connect_timeout: Duration::from_secs(5),
            capacity: 128 << 10,
            memory: Memory::Memfd,
            copy: false,
        }
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "wait" => self.wait = choose(value, &WAITS)?,
            "max_message" => self.max_message = size(value, 0..=LARGEST_MESSAGE)?,
            "connect_timeout" => self.connect_timeout = parse_duration(value)?,
            "capacity" => {
                let bytes = size(value, 1..=*CAPACITIES.end())?;
                self.capacity = bytes.next_power_of_two().max(*CAPACITIES.start());
            }
            "memory" => self.memory = choose(value, &MEMORIES)?,
            "copy" => self.copy = choose(value, &SWITCHES)?,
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

fn size(value: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    Some(parse_size(value)?).filter(|bytes| range.contains(bytes)).ok_or_else(|| {
        let (least, most) = (format_size(*range.start()), format_size(*range.end()));
        format!("{value:?} is not between {least} and {most}")
    })
}
