//! Addresses: `scheme://name?option=value&option`.

pub mod options;
pub mod pattern;
pub mod scheme;

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use self::options::{MEMORIES, Memory, Options, WAITS, Wait};
use self::pattern::Pattern;
use self::scheme::Scheme;
use crate::error::{Error, ErrorKind, Result};

/// The longest address, in bytes: a path of `PATH_MAX` and some options.
const LONGEST: usize = 8192;

/// The options that every scheme has.
const COMMON_OPTIONS: [&str; 2] = ["wait", "max_message"];

/// A checked address. Every call that takes an address takes this or a string.
///
/// ```
/// use nearwire::{Address, Wait};
///
/// let address = Address::parse("shm://jobs")?.wait(Wait::Spin)?.capacity(4096)?;
/// assert_eq!(address.to_string(), "shm://jobs?wait=spin&capacity=4096");
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Address {
    text: Arc<str>,
    /// The text without its credentials, which errors show.
    pub(crate) redacted: Arc<str>,
    pub(crate) options: Options,
    name: String,
}

impl Address {
    /// Checks an address. An unknown scheme or option is an error that suggests the nearest.
    pub fn parse(text: &str) -> Result<Self> {
        // A byte-order mark or a line end comes along when an address is read from a file.
        let text = text.trim_start_matches(nearwire_wire::text::BYTE_ORDER_MARK).trim();
        if text.len() > LONGEST {
            let start = redact(text).chars().take(40).chain(['…']).collect::<String>();
            let error = invalid(format!("an address has at most {LONGEST} bytes"));
            return Err(error.at(&start.into(), "parse"));
        }
        Self::split(text).map_err(|error| error.at(&redact(text).into(), "parse"))
    }

    fn split(text: &str) -> Result<Self> {
        let (place, query) = text.split_once('?').unwrap_or((text, ""));
        let (word, name) = place.split_once("://").unwrap_or((place, ""));
        let named = |scheme: &Scheme| scheme.capabilities().name.eq_ignore_ascii_case(word);
        let Some(scheme) = Scheme::known().find(named) else {
            let known: Vec<_> = Scheme::known().map(|s| s.capabilities().name).collect();
            let remedy = format!("{}; an address looks like shm://name", suggest(word, &known));
            return Err(invalid(format!("unknown scheme {:?}", redact(word))).remedy(remedy));
        };
        if name.chars().any(char::is_control) {
            return Err(invalid("the name holds a control character".into()));
        }
        let known = &[&COMMON_OPTIONS, scheme.capabilities().options].concat();
        let mut options = Options::new(scheme);
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            let Some(key) = known.iter().find(|name| name.eq_ignore_ascii_case(key)) else {
                // It may be part of a password with a question mark.
                let key = if redact(text).contains(key) { key } else { "***" };
                let cause = format!("{} has no option {key:?}", scheme.capabilities().name);
                return Err(invalid(cause).remedy(suggest(key, known)));
            };
            options.set(key, value).map_err(|why| invalid(format!("option {key}: {why}")))?;
        }
        Ok(Self { text: text.into(), redacted: redact(text).into(), options, name: name.into() })
    }

    /// The mechanism.
    pub fn scheme(&self) -> Scheme {
        self.options.scheme
    }

    /// What stands between `://` and `?`. It is empty in an unnamed address such as `pipe`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name as a path, for the schemes that have one. It is percent-decoded, as in a URI.
    pub fn path(&self) -> PathBuf {
        OsString::from_vec(percent_decode_str(&self.name).collect()).into()
    }

    /// How many senders a receiver waits for before it is `Closed`, if `?senders` says so.
    pub fn expected_senders(&self) -> Option<usize> {
        self.options.senders
    }

    /// The longest message that this address allows, in bytes. The kernel may allow less.
    pub fn message_limit(&self) -> usize {
        self.options.max_message
    }

    /// Sets `wait`.
    pub fn wait(self, wait: Wait) -> Result<Self> {
        self.with("wait", word_for(wait, &WAITS))
    }

    /// Sets `memory`.
    pub fn memory(self, memory: Memory) -> Result<Self> {
        self.with("memory", word_for(memory, &MEMORIES))
    }

    /// Sets `capacity`, the size of the ring in bytes.
    pub fn capacity(self, bytes: usize) -> Result<Self> {
        self.with("capacity", bytes)
    }

    /// Sets `max_message`, in bytes.
    pub fn max_message(self, bytes: usize) -> Result<Self> {
        self.with("max_message", bytes)
    }

    /// Sets `connect_timeout`, how long a sender waits for the name.
    pub fn connect_timeout(self, timeout: Duration) -> Result<Self> {
        match timeout.as_nanos().min(u64::MAX.into()) {
            ns if ns.is_multiple_of(1_000_000) => {
                self.with("connect_timeout", format_args!("{}ms", ns / 1_000_000))
            }
            ns => self.with("connect_timeout", format_args!("{ns}ns")),
        }
    }

    /// Sets `copy`: whether large messages are copied out of shared memory.
    pub fn copy(self, copy: bool) -> Result<Self> {
        self.with("copy", copy)
    }

    /// Sets any option by its name, as in `.with("depth", 5)` or `.with("keep", true)`.
    pub fn with(self, option: &str, value: impl fmt::Display) -> Result<Self> {
        // Of an option given twice, the last counts.
        let separator = if self.text.contains('?') { '&' } else { '?' };
        Self::parse(&format!("{}{separator}{option}={value}", self.text))
    }

    /// The text of an option, as it was last given.
    pub(crate) fn option(&self, name: &str) -> Option<&str> {
        let mut pairs = self
            .text
            .split_once('?')?
            .1
            .rsplit('&')
            .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        pairs.find_map(|(key, value)| key.eq_ignore_ascii_case(name).then_some(value))
    }

    /// The address without its credentials, for a log.
    pub fn redacted(&self) -> String {
        self.redacted.to_string()
    }

    /// Whether its topic or service is reached through another program.
    pub(crate) fn is_remote(&self) -> bool {
        self.scheme() != Scheme::Shm || self.options.is_brokered
    }

    /// The same address with another name.
    pub(crate) fn renamed(&self, name: impl fmt::Display) -> Result<Self> {
        let query = self.text.find('?').map_or("", |at| &self.text[at..]);
        Self::parse(&format!("{}://{name}{query}", self.scheme().capabilities().name))
    }

    /// Parses the address of a call that opens a name both ways.
    pub(crate) fn two_way(text: &str, call: &'static str) -> Result<Self> {
        let address = Self::parse(text)?.direct(Pattern::Connection, call)?.with_name(call)?;
        if address.scheme().capabilities().duplex {
            return Ok(address);
        }
        let error = Error::new(ErrorKind::Unsupported, "this scheme goes one way only");
        Err(error
            .remedy("use Sender::open and Receiver::open, or shm, unix, seqpacket or tcp")
            .at(&address.redacted, call))
    }

    /// Parses the address of a topic.
    pub(crate) fn topic(text: &str) -> Result<Self> {
        let address = Self::parse(text)?;
        match address.scheme() {
            Scheme::Nats => address.used_for(Pattern::Topic, "open"),
            Scheme::Shm => address.used_for(Pattern::Topic, "open")?.with_name("open"),
            _ => {
                let error = Error::new(ErrorKind::Unsupported, "this scheme has no topics");
                Err(error.remedy("use shm:// or nats://").at(&address.redacted, "open"))
            }
        }
    }

    /// Parses the address of a service.
    pub(crate) fn service(text: &str) -> Result<Self> {
        let address = Self::parse(text)?;
        match address.scheme() {
            Scheme::Nats => address.used_for(Pattern::Service, "open"),
            Scheme::Shm | Scheme::Tcp | Scheme::Unix => {
                address.used_for(Pattern::Service, "open")?.with_name("open")
            }
            _ => {
                let error = Error::new(ErrorKind::Unsupported, "this scheme has no services");
                let remedy = "use shm:// or nats://, or a broker on tcp:// or unix://";
                Err(error.remedy(remedy).at(&address.redacted, "open"))
            }
        }
    }

    /// Checks the address of any kind of channel.
    fn direct(self, pattern: Pattern, call: &'static str) -> Result<Self> {
        if self.scheme() == Scheme::Nats {
            let error = Error::new(ErrorKind::Unsupported, "nats has no channels");
            let remedy = "use Publisher and Subscriber, or Client and Server";
            return Err(error.remedy(remedy).at(&self.redacted, call));
        }
        self.used_for(pattern, call)
    }

    /// Refuses an option that neither end of `pattern` would heed, so that none is ever ignored.
    fn used_for(self, pattern: Pattern, call: &'static str) -> Result<Self> {
        let known = self.scheme().capabilities().options.iter().copied();
        let (used, unused): (Vec<_>, Vec<_>) =
            known.partition(|option| pattern.uses(option, self.scheme()));
        let Some(option) = unused.into_iter().find(|option| self.option(option).is_some()) else {
            return Ok(self);
        };
        let cause = format!("the option {option} means nothing to {}", pattern.describe());
        let choices = [&COMMON_OPTIONS[..], &used].concat().join(", ");
        Err(invalid(cause)
            .remedy(format!("drop it; the choices are {choices}"))
            .at(&self.redacted, call))
    }

    /// Parses the address of a call that opens a channel's name.
    pub(crate) fn named(text: &str, call: &'static str) -> Result<Self> {
        Self::parse(text)?.direct(Pattern::Channel, call)?.with_name(call)
    }

    fn with_name(self, call: &'static str) -> Result<Self> {
        let address = self;
        let capabilities = address.scheme().capabilities();
        let error = if !capabilities.named {
            invalid(format!("a {} has no name to open", capabilities.name))
                .remedy("use it with channel or spawn, or choose a named scheme such as shm://name")
        } else if address.name.is_empty() {
            invalid("the address has no name".into())
                .remedy("write it as in shm://name, unix:///path or tcp://host:port")
        } else if address.options.memory == Memory::Anon {
            invalid("anonymous memory cannot be opened by name".into())
                .remedy("drop ?memory=anon, or use it with channel")
        } else {
            return Ok(address);
        };
        Err(error.at(&address.redacted, call))
    }

    /// Parses the address of a call that makes both ends itself.
    pub(crate) fn unnamed(text: &str, call: &'static str) -> Result<Self> {
        let address = Self::parse(text)?.direct(Pattern::Unnamed, call)?;
        if address.name.is_empty() {
            return Ok(address);
        }
        let remedy = format!("write just {:?}", address.scheme().capabilities().name);
        Err(invalid("this call takes no name".into()).remedy(remedy).at(&address.redacted, call))
    }
}

/// Puts stars in the place of credentials, also in an address that is not valid.
fn redact(text: &str) -> String {
    let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
    let has_paths = ["shm", "file", "fifo", "unix", "seqpacket", "dgram", "mq"];
    let text = match rest.rsplit_once('@') {
        Some((_, rest)) if scheme.is_empty() => format!("***@{rest}"),
        Some((_, rest)) if !has_paths.contains(&&*scheme.to_lowercase()) => {
            format!("{scheme}://***@{rest}")
        }
        _ => text.into(),
    };
    let hide = |part: &str| match part.get(..5).filter(|key| key.eq_ignore_ascii_case("auth=")) {
        Some(key) => format!("{key}***{}", if part.ends_with('&') { "&" } else { "" }),
        None => part.into(),
    };
    text.split_inclusive(['?', '&']).map(hide).collect()
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidAddress, cause)
}

fn word_for<T: PartialEq>(value: T, words: &[(&'static str, T)]) -> &'static str {
    words.iter().find(|(_, other)| *other == value).map_or("", |&(word, _)| word)
}

fn suggest(typed: &str, known: &[&str]) -> String {
    let typed = typed.to_lowercase();
    let distances = known.iter().map(|word| (strsim::osa_distance(&typed, word), word));
    match distances.min() {
        Some((distance, word)) if distance <= word.len().div_ceil(3).max(2) => {
            format!("did you mean {word:?}? The choices are {}", known.join(", "))
        }
        _ => format!("the choices are {}", known.join(", ")),
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text)
    }
}

impl AsRef<str> for Address {
    fn as_ref(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.redacted().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        let error = Address::parse(text).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidAddress);
        error.to_string()
    }

    #[test]
    fn options_are_read_in_any_letter_case() {
        let address =
            Address::parse("\u{feff}SHM://Jobs?Wait=SPIN&capacity=3mib&copy\r\n").unwrap();
        assert_eq!((address.scheme(), address.name()), (Scheme::Shm, "Jobs"));
        let Options { wait, capacity, copy, .. } = address.options;
        assert_eq!((wait, capacity, copy), (Wait::Spin, 4 << 20, true));
    }

    #[test]
    fn a_mistyped_word_is_named_with_the_nearest() {
        assert!(refusal("smh://a").contains("\"smh\"\n  did you mean \"shm\""));
        assert!(
            refusal("shm://a?capasity=1M").contains("\"capasity\"\n  did you mean \"capacity\"")
        );
        assert!(refusal("shm://a?wait=fast").contains("not one of auto, spin, sleep"));
        assert!(refusal("pipe?copy").contains("pipe has no option \"copy\""));
        assert!(refusal("shm://a?capacity=2GiB").contains("and 1 GiB"));
    }

    #[test]
    fn an_address_cannot_steer_the_terminal() {
        assert!(!refusal("shm://a\u{1b}[2J").contains('\u{1b}'));
        assert!(refusal(&"x".repeat(100_000)).len() < 200);
    }

    #[test]
    fn errors_and_debug_output_leave_credentials_out() {
        for text in [
            "nats://me:secret@a/b?x",
            "nat://secret@a",
            "tcp://a?secret@a:1",
            "me:secret@a",
            "unix://@a?auth=secret&x",
        ] {
            assert!(!refusal(text).lines().next().unwrap().contains("secret"), "{text}");
        }
        assert_eq!(
            format!("{:?}", Address::parse("nats://secret@a/b?tls").unwrap()),
            "\"nats://***@a/b?tls\""
        );
    }

    #[test]
    fn every_setter_reaches_its_option() -> Result<()> {
        let address = Address::parse("shm://a?wait=spin")?
            .wait(Wait::Sleep)?
            .memory(Memory::Posix)?
            .max_message(9)?
            .connect_timeout(Duration::from_millis(7))?
            .copy(true)?;
        let typed = "shm://a?wait=sleep&memory=posix&max_message=9&connect_timeout=7ms&copy";
        assert_eq!(address.options, Address::parse(typed)?.options);
        Ok(())
    }
}
