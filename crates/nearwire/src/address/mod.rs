//! Addresses: `scheme://name?option=value&option`.

pub mod options;
pub mod pattern;
mod redact;
pub mod scheme;
mod suggest;

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use self::options::{MEMORIES, Memory, Options, WAITS, Wait, pairs};
use self::redact::redact;
use self::scheme::Scheme;
use self::suggest::suggest;
use crate::error::{Error, Result};

/// The longest address, in bytes: a path of `PATH_MAX` and some options.
const LONGEST: usize = 8192;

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
        let redacted: Arc<str> = redact(text).into();
        if text.len() > LONGEST {
            let start: String = redacted.chars().take(40).chain(['…']).collect();
            let error = Error::invalid_address(format!("an address has at most {LONGEST} bytes"));
            return Err(error.at(&start.into(), "parse"));
        }
        let (name, options) =
            split(text, &redacted).map_err(|error| error.at(&redacted, "parse"))?;
        Ok(Self { text: text.into(), redacted, options, name: name.into() })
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

    /// Whether `?depth` or `?overflow` says what happens to a subscriber that falls behind.
    pub fn chooses_overflow(&self) -> bool {
        self.options.depth.is_some() || self.options.block.is_some()
    }

    /// The name that `?schema` gives to what the messages hold.
    pub fn schema(&self) -> Option<&str> {
        self.option("schema")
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

    /// Sets `reserve`, the bytes that an end on `shm` takes when it opens.
    pub fn reserve(self, bytes: usize) -> Result<Self> {
        self.with("reserve", bytes)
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
        let (_, query) = self.text.split_once('?')?;
        pairs(query).rfind(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    /// The address without its credentials, for a log.
    pub fn redacted(&self) -> String {
        self.redacted.to_string()
    }

    /// Whether its messages go any other way than straight through shared memory. A topic or a
    /// service is then reached through another program.
    pub(crate) fn is_remote(&self) -> bool {
        self.scheme() != Scheme::Shm || self.options.is_brokered
    }

    /// The same address with another name.
    pub(crate) fn renamed(&self, name: impl fmt::Display) -> Result<Self> {
        let query = self.text.find('?').map_or("", |at| &self.text[at..]);
        Self::parse(&format!("{}://{name}{query}", self.scheme().capabilities().name))
    }
}

/// Takes an address apart into its name and its options, which include the scheme.
fn split<'a>(text: &'a str, redacted: &str) -> Result<(&'a str, Options)> {
    let (before_query, query) = text.split_once('?').unwrap_or((text, ""));
    let (word, name) = before_query.split_once("://").unwrap_or((before_query, ""));
    let is_meant = |scheme: &Scheme| scheme.capabilities().name.eq_ignore_ascii_case(word);
    let Some(scheme) = Scheme::known().find(is_meant) else {
        let known: Vec<_> = Scheme::known().map(|scheme| scheme.capabilities().name).collect();
        let remedy = format!("{}; an address looks like shm://name", suggest(word, &known));
        return Err(
            Error::invalid_address(format!("unknown scheme {:?}", redact(word))).remedy(remedy)
        );
    };
    if name.chars().any(char::is_control) {
        return Err(Error::invalid_address("the name holds a control character"));
    }
    Ok((name, Options::parse(scheme, query, redacted)?))
}

fn word_for<T: PartialEq>(value: T, words: &[(&'static str, T)]) -> &'static str {
    words.iter().find(|(_, other)| *other == value).map_or("", |&(word, _)| word)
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
        self.redacted.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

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
