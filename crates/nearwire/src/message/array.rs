//! Messages that are arrays, as NumPy sends and receives them.
//!
//! ```
//! use nearwire::array::Layout;
//!
//! let (mut tx, mut rx) = nearwire::channel("shm")?;
//! let layout = Layout::new("|u1", 1, &[1080, 1920, 3])?;
//! let mut frame = tx.loan(layout.message_len())?;
//! layout.write(&mut frame)?.fill(7);
//! tx.send_loan(frame)?;
//!
//! let message = rx.recv()?;
//! let (layout, pixels) = Layout::read(&message)?;
//! assert_eq!((layout.shape(), pixels[0]), (&[1080, 1920, 3][..], 7));
//! # Ok::<(), nearwire::Error>(())
//! ```
//!
//! The manual's page on formats has the bytes of the header.

use crate::error::{Error, ErrorKind, Result};

/// The most dimensions, as in NumPy.
pub const MOST_DIMENSIONS: usize = 64;

const MAGIC: &[u8; 4] = b"NWAR";
const VERSION: u16 = 1;
/// The length of the header before the shape.
const FIXED: usize = 16;
const ALIGNMENT: usize = 64;
const LONGEST_DTYPE: usize = 1 << 20;

/// The type and the shape of an array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout<'a> {
    dtype: &'a str,
    item_size: usize,
    shape: Vec<usize>,
}

impl<'a> Layout<'a> {
    /// `dtype` is NumPy's name for items of `item_size` bytes, such as `<f4`, or JSON for records.
    pub fn new(dtype: &'a str, item_size: usize, shape: &[usize]) -> Result<Self> {
        if shape.len() > MOST_DIMENSIONS {
            let count = shape.len();
            return Err(Error::invalid_data(format!(
                "an array has {count} dimensions, over {MOST_DIMENSIONS}"
            )));
        }
        if dtype.is_empty() || dtype.len() > LONGEST_DTYPE || dtype.contains('\0') {
            return Err(Error::invalid_data(
                "an array's dtype must have 1 byte to 1 MiB, and no NUL",
            ));
        }
        // Zeroes are left out, so that no partial product of an empty array's shape overflows.
        let mut factors = shape.iter().chain([&item_size]).filter(|&&factor| factor > 0);
        let size = factors.try_fold(1usize, |size, &factor| size.checked_mul(factor));
        if size.is_none_or(|size| size > usize::MAX / 4) || u32::try_from(item_size).is_err() {
            let cause = format!("an array of {shape:?} items of {item_size} bytes is too large");
            return Err(Error::new(ErrorKind::TooLarge, cause).remedy(""));
        }
        Ok(Self { dtype, item_size, shape: shape.into() })
    }

    /// Gives the layout of a message, and its items.
    pub fn read(message: &'a [u8]) -> Result<(Self, &'a [u8])> {
        if !message.starts_with(MAGIC) {
            return Err(Error::invalid_data("the message is not an array")
                .remedy("send it with send_array"));
        }
        let damaged = || Error::invalid_data("the array's header is damaged");
        let number = |at: usize, len: usize| {
            let mut bytes = [0; 8];
            bytes[..len].copy_from_slice(message.get(at..at + len).ok_or_else(damaged)?);
            usize::try_from(u64::from_le_bytes(bytes)).map_err(|_| damaged())
        };
        let version = number(4, 2)?;
        if version != usize::from(VERSION) {
            return Err(Error::invalid_data(format!(
                "the array's header has version {version}, not {VERSION}"
            )));
        }
        let shape: Vec<_> =
            (0..number(6, 2)?).map(|index| number(FIXED + 8 * index, 8)).collect::<Result<_>>()?;
        let rest = message.get(FIXED + 8 * shape.len()..).ok_or_else(damaged)?;
        let dtype_len = number(12, 4)?;
        let dtype = rest.get(..dtype_len).filter(|_| rest.get(dtype_len) == Some(&0));
        let dtype = dtype.and_then(|dtype| str::from_utf8(dtype).ok()).ok_or_else(damaged)?;
        let layout = Self::new(dtype, number(8, 4)?, &shape).map_err(|_| damaged())?;
        layout.check_len(message.len())?;
        let items = &message[layout.offset()..];
        Ok((layout, items))
    }

    /// Writes the header to a message of [`message_len`](Self::message_len) bytes, and gives the
    /// place of its items.
    pub fn write<'m>(&self, message: &'m mut [u8]) -> Result<&'m mut [u8]> {
        self.check_len(message.len())?;
        let mut bytes = MAGIC.to_vec();
        bytes.extend(VERSION.to_le_bytes());
        bytes.extend((self.shape.len() as u16).to_le_bytes());
        bytes.extend((self.item_size as u32).to_le_bytes());
        bytes.extend((self.dtype.len() as u32).to_le_bytes());
        bytes.extend(self.shape.iter().flat_map(|&len| (len as u64).to_le_bytes()));
        bytes.extend(self.dtype.as_bytes());
        bytes.resize(self.offset(), 0);
        let (header, items) = message.split_at_mut(bytes.len());
        header.copy_from_slice(&bytes);
        Ok(items)
    }

    /// The type of the items. In a message, a NUL follows it.
    pub fn dtype(&self) -> &'a str {
        self.dtype
    }

    /// The bytes in one item.
    pub fn item_size(&self) -> usize {
        self.item_size
    }

    /// The length of each dimension. With none, the array is one item.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Where the items start in a message.
    pub fn offset(&self) -> usize {
        (FIXED + 8 * self.shape.len() + self.dtype.len() + 1).next_multiple_of(ALIGNMENT)
    }

    /// The length of the header and the items together.
    pub fn message_len(&self) -> usize {
        self.offset() + self.item_size * self.shape.iter().product::<usize>()
    }

    fn check_len(&self, len: usize) -> Result<()> {
        match self.message_len() {
            wanted if wanted == len => Ok(()),
            wanted => {
                Err(Error::invalid_data(format!("this array takes {wanted} bytes, not {len}")))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(layout: &Layout<'_>) -> Vec<u8> {
        let mut message = vec![0xff; layout.message_len()];
        layout.write(&mut message).unwrap().fill(7);
        message
    }

    #[test]
    fn the_header_has_the_documented_bytes() {
        let mut expected = b"NWAR\x01\0\x02\0\x04\0\0\0\x03\0\0\0".to_vec();
        expected.extend(b"\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0<f4");
        expected.resize(64, 0);
        expected.resize(64 + 24, 7);
        assert_eq!(message(&Layout::new("<f4", 4, &[2, 3]).unwrap()), expected);
    }

    #[test]
    fn a_damaged_header_is_refused_or_fits_its_message() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let shape: Vec<_> = (0..random.usize(..6)).map(|_| random.usize(..4)).collect();
            let dtype = "V".repeat(random.usize(1..70));
            let layout = Layout::new(&dtype, random.usize(..9), &shape).unwrap();
            let mut bytes = message(&layout);
            assert_eq!(Layout::read(&bytes).unwrap().0, layout);

            bytes[random.usize(..layout.offset())] = random.u8(..);
            bytes.truncate(random.usize(..2 * bytes.len()));
            match Layout::read(&bytes) {
                Ok((read, items)) => {
                    assert_eq!(items.len(), read.item_size * read.shape.iter().product::<usize>())
                }
                Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidData),
            }
        }
    }

    #[test]
    fn a_shape_that_overflows_is_too_large_even_when_it_is_empty() {
        for shape in [&[usize::MAX, 2][..], &[1 << 40, 1 << 40, 0]] {
            assert_eq!(Layout::new("|u1", 1, shape).unwrap_err().kind(), ErrorKind::TooLarge);
        }
    }
}
