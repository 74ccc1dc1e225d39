//! Settings files in TOML, with errors that give the line.

use std::fmt::{self, Display};
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nearwire_wire::units::{format_count, format_size, parse_duration, parse_size};
use serde::de::{self, Deserialize, DeserializeOwned, Deserializer};
pub use toml::Spanned;

use crate::error::context;

const MAX_FILE: u64 = 4 << 20;

/// A settings file. Its errors read `path:line: cause`.
pub struct File {
    path: PathBuf,
    text: String,
}

impl File {
    /// Reads up to 4 MiB of UTF-8, or of UTF-16 with a byte-order mark.
    pub fn read(path: &Path) -> io::Result<Self> {
        Ok(Self { path: path.into(), text: read_text(path)? })
    }

    /// Parses it.
    pub fn parse<T: DeserializeOwned>(&self) -> io::Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            self.fault(error.span().map_or(0, |span| span.start), error.message().trim())
        })
    }

    /// An error about a value.
    pub fn error<T>(&self, value: &Spanned<T>, cause: impl Display) -> io::Error {
        self.fault(value.span().start, cause)
    }

    fn fault(&self, offset: usize, cause: impl Display) -> io::Error {
        let line = 1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        let text = format!("{}:{line}: {cause}", self.path.display());
        io::Error::new(io::ErrorKind::InvalidInput, text)
    }

    /// Resolves a path in the file against the file's own directory.
    pub fn path(&self, given: &Spanned<String>) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(given.get_ref())
    }

    /// Sets `target` if a value was given, which must be in `range`.
    pub fn set<T: Amount>(
        &self,
        target: &mut T::Value,
        given: &Option<Spanned<T>>,
        range: RangeInclusive<T::Value>,
    ) -> io::Result<()> {
        let Some(given) = given else { return Ok(()) };
        if !range.contains(&given.get_ref().value()) {
            let [low, high] = [*range.start(), *range.end()].map(T::show);
            return Err(self.error(given, format!("this must be from {low} to {high}")));
        }
        *target = given.get_ref().value();
        Ok(())
    }
}

/// Reads a file of text, and makes every line end an LF.
pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    let invalid = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
    let read = || {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MAX_FILE {
            return Err(invalid("it is over the limit of 4 MiB".into()));
        }
        nearwire_wire::text::decode(&bytes).map_err(|error| invalid(error.to_string()))
    };
    let text = read().map_err(context(format!("cannot read {path:?}")))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// A count, a size or a time.
pub trait Amount {
    /// How a program holds it.
    type Value: Copy + PartialOrd;
    /// Gives that.
    fn value(&self) -> Self::Value;
    /// Writes one as a user would.
    fn show(value: Self::Value) -> String;
}

/// A number of bytes, or a text such as `"64KiB"`.
pub struct Size(usize);

/// A number of seconds, or a text such as `"250ms"`.
pub struct Time(Duration);

impl Amount for usize {
    type Value = usize;

    fn value(&self) -> usize {
        *self
    }

    fn show(value: usize) -> String {
        format_count(value as u64)
    }
}

impl Amount for Size {
    type Value = usize;

    fn value(&self) -> usize {
        self.0
    }

    fn show(value: usize) -> String {
        format_size(value)
    }
}

impl Amount for Time {
    type Value = Duration;

    fn value(&self) -> Duration {
        self.0
    }

    fn show(value: Duration) -> String {
        format!("{value:?}")
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = from.deserialize_any(AsText("a size such as \"64KiB\""))?;
        parse_size(&text).map(Self).map_err(de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = from.deserialize_any(AsText("a time such as \"5s\""))?;
        parse_duration(&text).map(Self).map_err(de::Error::custom)
    }
}

/// Reads a string or a number as text. The field says what was expected, for the error.
struct AsText(&'static str);

impl de::Visitor<'_> for AsText {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_f64<E>(self, number: f64) -> Result<String, E> {
        Ok(number.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Example {
        size: Option<Spanned<Size>>,
        time: Option<Spanned<Time>>,
    }

    fn load(bytes: &[u8]) -> Result<(usize, Duration), String> {
        let saved = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&saved, bytes).unwrap();
        let load = || {
            let (file, mut both) = (File::read(saved.path())?, (0, Duration::ZERO));
            let example: Example = file.parse()?;
            file.set(&mut both.0, &example.size, 1..=1 << 20)?;
            file.set(&mut both.1, &example.time, Duration::ZERO..=Duration::MAX)?;
            Ok(both)
        };
        load().map_err(|error: io::Error| error.to_string())
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = "# é\nsize = \"4kib\"\ntime = 1.5\n";
        let wide = |unit: fn(u16) -> [u8; 2]| {
            format!("\u{feff}{clean}").encode_utf16().flat_map(unit).collect()
        };
        for bytes in [
            clean.into(),
            format!("\u{feff}{}", clean.replace('\n', "\r\n")).into(),
            clean.replace('\n', "\r").into(),
            wide(u16::to_le_bytes),
            wide(u16::to_be_bytes),
            Vec::from("size = 4096\ntime = '1500 MS'"),
        ] {
            assert_eq!(load(&bytes), Ok((4096, Duration::from_millis(1500))));
        }
    }

    #[test]
    fn an_error_gives_the_line() {
        for (text, error) in [
            (&b"\r\n\r\nsise = 1"[..], ":3: unknown field `sise`, expected `size` or `time`"),
            (b"time = 1\nsize = '2MiB'", ":2: this must be from 1 B to 1 MiB"),
            (b"\nsize = -1", ":2: \"-1\" is not a size"),
            (b"\ntime = true", ":2: invalid type: boolean `true`, expected a time such as"),
            (b"\n\n\nsize = ", ":4: "),
            (b"\n# \xe9", "line 2 is not UTF-8"),
        ] {
            let got = load(text).unwrap_err();
            assert!(got.contains(error), "{got}");
        }
    }
}
