//! Messages that hold several arrays by name, and metadata in JSON.
//!
//! ```
//! use nearwire::{array, arrays};
//!
//! let (mut tx, mut rx) = nearwire::channel("shm")?;
//! let rgb = array::Layout::new("|u1", 1, &[1080, 1920, 3])?;
//! let depth = array::Layout::new("<f4", 4, &[1080, 1920])?;
//! let layout = arrays::Layout::new([("rgb", rgb), ("depth", depth)], Some(r#"{"frame": 7}"#))?;
//! let mut frame = tx.loan(layout.message_len())?;
//! layout.write(&mut frame)?[0].fill(7);
//! tx.send_loan(frame)?;
//!
//! let message = rx.recv()?;
//! let arrays = message.arrays()?;
//! let (rgb, pixels) = arrays.get("rgb")?;
//! assert_eq!((rgb.shape(), pixels[0]), (&[1080, 1920, 3][..], 7));
//! assert_eq!(arrays.meta(), Some(r#"{"frame": 7}"#));
//! # Ok::<(), nearwire::Error>(())
//! ```
//!
//! Such a message has [parts](crate::parts): the metadata, the names, and then each
//! [array](mod@crate::array) with its own header.

use std::collections::HashSet;

use nearwire_wire::units::{format_count, format_size};
use serde::de::IgnoredAny;

use super::array;
use super::parts::{self, Kind, MOST_PARTS, Parts};
use crate::error::{Error, ErrorKind, Result};

/// The parts before the first array.
const LEADING_PARTS: usize = 2;

/// The most arrays in one message.
pub const MOST_ARRAYS: usize = MOST_PARTS - LEADING_PARTS;
/// The longest name of an array, in bytes.
pub const LONGEST_NAME: usize = 1024;
/// The longest metadata, in bytes of JSON.
pub const LONGEST_META: usize = 16 << 20;

/// The arrays and the metadata of a message that is to be sent.
#[derive(Clone, Debug)]
pub struct Layout<'a> {
    meta: &'a str,
    /// Each with a NUL after it.
    names: String,
    arrays: Vec<array::Layout<'a>>,
    parts: parts::Layout,
}

impl<'a> Layout<'a> {
    /// Takes each array's name and layout. The names must differ, and `meta` must be JSON.
    pub fn new<'n>(
        arrays: impl IntoIterator<Item = (&'n str, array::Layout<'a>)>,
        meta: Option<&'a str>,
    ) -> Result<Self> {
        let (names, arrays): (Vec<_>, Vec<_>) = arrays.into_iter().take(MOST_ARRAYS + 1).unzip();
        if arrays.len() > MOST_ARRAYS {
            let cause =
                format!("a message has at most {} arrays", format_count(MOST_ARRAYS as u64));
            return Err(Error::new(ErrorKind::TooLarge, cause).remedy("send several messages"));
        }
        check_names(&names)?;
        meta.map(check_meta).transpose()?;
        let meta = meta.unwrap_or_default();
        let names: String = names.into_iter().flat_map(|name| [name, "\0"]).collect();
        let array_lens = arrays.iter().map(array::Layout::message_len);
        let lens = [meta.len(), names.len()].into_iter().chain(array_lens);
        let parts = parts::Layout::of_kind(Kind::Arrays, lens)?;
        Ok(Self { meta, names, arrays, parts })
    }

    /// The length of the whole message.
    pub fn message_len(&self) -> usize {
        self.parts.message_len()
    }

    /// Where the items of each array start in the message.
    pub fn offsets(&self) -> impl Iterator<Item = usize> {
        let places = self.parts.ranges()[LEADING_PARTS..].iter();
        places.zip(&self.arrays).map(|(place, array)| place.start + array.offset())
    }

    /// Writes all but the items to a message of [`message_len`](Self::message_len) bytes, and gives
    /// the place of each array's items.
    pub fn write<'m>(&self, message: &'m mut [u8]) -> Result<Vec<&'m mut [u8]>> {
        let mut places = self.parts.write(message)?;
        for (text, place) in [self.meta, &self.names].into_iter().zip(&mut places) {
            place.copy_from_slice(text.as_bytes());
        }
        self.arrays.iter().zip(places).map(|(array, place)| array.write(place)).collect()
    }
}

fn check_names(names: &[&str]) -> Result<()> {
    let mut seen = HashSet::with_capacity(names.len());
    for &name in names {
        if name.len() > LONGEST_NAME || name.contains('\0') {
            let cause = format!("an array's name has at most {LONGEST_NAME} bytes, and no NUL");
            return Err(Error::invalid_data(cause));
        }
        if !seen.insert(name) {
            return Err(Error::invalid_data(format!("two arrays have the name {name:?}")));
        }
    }
    Ok(())
}

fn check_meta(meta: &str) -> Result<()> {
    if meta.len() > LONGEST_META {
        let (len, limit) = (format_count(meta.len() as u64), format_size(LONGEST_META));
        let cause = format!("metadata of {len} bytes is over the limit of {limit}");
        return Err(Error::new(ErrorKind::TooLarge, cause).remedy("send long values as arrays"));
    }
    let parsed = serde_json::from_str::<IgnoredAny>(meta).map(drop);
    parsed.map_err(|error| Error::invalid_data(format!("the metadata is not JSON: {error}")))
}

/// The arrays and the metadata of a received message.
#[derive(Clone, Debug)]
pub struct Arrays<'a> {
    meta: &'a str,
    arrays: Vec<(&'a str, array::Layout<'a>, &'a [u8])>,
}

impl<'a> Arrays<'a> {
    /// Checks all of a message's headers. A message of another kind, or a damaged one, gives
    /// [`InvalidData`](ErrorKind::InvalidData).
    pub fn read(message: &'a [u8]) -> Result<Self> {
        let parts = Parts::read_as(message, Kind::Arrays)?;
        let damaged = |what| Error::invalid_data(format!("the arrays' {what} is damaged"));
        let text = |index| parts.get(index).and_then(|part| str::from_utf8(part).ok());
        let meta = text(0).filter(|meta| meta.len() <= LONGEST_META);
        let meta = meta.ok_or_else(|| damaged("metadata"))?;
        let names = text(1).filter(|names| names.is_empty() || names.ends_with('\0'));
        let names = names.ok_or_else(|| damaged("list of names"))?;
        let names: Vec<_> = names.split_terminator('\0').take(parts.len()).collect();
        if LEADING_PARTS + names.len() != parts.len() {
            return Err(damaged("list of names"));
        }
        check_names(&names)?;
        let read = |(name, part)| array::Layout::read(part).map(|(of, items)| (name, of, items));
        let arrays = names.into_iter().zip(parts.iter().skip(LEADING_PARTS)).map(read);
        Ok(Self { meta, arrays: arrays.collect::<Result<_>>()? })
    }

    /// The metadata as JSON text, if there is any. Parse it with any library.
    pub fn meta(&self) -> Option<&'a str> {
        Some(self.meta).filter(|meta| !meta.is_empty())
    }

    /// The layout and the items of an array. An unknown name gives [`NotFound`](ErrorKind::NotFound).
    pub fn get(&self, name: &str) -> Result<(&array::Layout<'a>, &'a [u8])> {
        let found = self.iter().find(|&(other, ..)| other == name);
        found.map(|(_, layout, items)| (layout, items)).ok_or_else(|| {
            let names: Vec<_> = self.iter().map(|(name, ..)| name).take(20).collect();
            Error::new(ErrorKind::NotFound, format!("the message has no array {name:?}"))
                .remedy(format!("its arrays start with {names:?}"))
        })
    }

    /// Each array's name, layout and items, in the sender's order. A NUL follows each name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&'a str, &array::Layout<'a>, &'a [u8])> {
        self.arrays.iter().map(|(name, layout, items)| (*name, layout, *items))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(shape: &[usize]) -> array::Layout<'static> {
        array::Layout::new("|u1", 1, shape).unwrap()
    }

    #[test]
    fn what_cannot_be_read_back_exactly_is_refused() {
        let kind = |names: &[&str], meta| {
            let arrays = names.iter().map(|&name| (name, bytes(&[1])));
            Layout::new(arrays, meta).unwrap_err().kind()
        };
        assert_eq!(kind(&["a", "a"], None), ErrorKind::InvalidData);
        assert_eq!(kind(&["a\0b"], None), ErrorKind::InvalidData);
        assert_eq!(kind(&[&"a".repeat(LONGEST_NAME + 1)], None), ErrorKind::InvalidData);
        assert_eq!(kind(&[], Some("{frame: 7}")), ErrorKind::InvalidData);
        assert_eq!(kind(&[], Some("")), ErrorKind::InvalidData);
        let long = "1".repeat(LONGEST_META + 1);
        assert_eq!(kind(&[], Some(&long)), ErrorKind::TooLarge);
    }

    #[test]
    fn any_arrays_come_back_and_a_damaged_message_is_refused_or_fits() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..10_000 {
            let names = &["", "rgb", "глубина", "a b"][..random.usize(..5)];
            let shapes: Vec<_> = names.iter().map(|_| [random.usize(..9), 2]).collect();
            let meta = random.bool().then_some(r#"{"frame":[7,null]}"#);
            let arrays = names.iter().zip(&shapes).map(|(&name, shape)| (name, bytes(shape)));
            let layout = Layout::new(arrays, meta).unwrap();
            let mut message = vec![0xee; layout.message_len()];
            for (value, items) in (1..).zip(layout.write(&mut message).unwrap()) {
                items.fill(value);
            }

            let read = Arrays::read(&message).unwrap();
            assert_eq!((read.meta(), read.iter().len()), (meta, names.len()));
            for (index, offset) in layout.offsets().enumerate() {
                let (array, items) = read.get(names[index]).unwrap();
                assert_eq!(array.shape(), shapes[index]);
                assert_eq!(items.as_ptr(), message[offset..].as_ptr());
                assert!(items.iter().all(|&item| usize::from(item) == index + 1));
            }
            assert_eq!(read.get("other").unwrap_err().kind(), ErrorKind::NotFound);

            let at = random.usize(..message.len());
            message[at] = random.u8(..);
            message.truncate(random.usize(..4 * message.len()));
            match Arrays::read(&message) {
                Ok(read) => assert!(read.iter().all(|(_, array, items)| {
                    items.len() == array.item_size() * array.shape().iter().product::<usize>()
                })),
                Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidData),
            }
        }
    }
}
