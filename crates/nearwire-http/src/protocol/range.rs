//! The `Range` header.

use std::ops::Range;

use super::header::{members, number};

/// A request for more ranges than this gets the whole file.
const MAX_RANGES: usize = 256;

/// The ranges asked of a file of `len` bytes. An empty list means 416, and `None` means that the
/// header is to be ignored.
pub fn parse(header: &[u8], len: u64) -> Option<Vec<Range<u64>>> {
    let (unit, list) = header.split_at_checked(6)?;
    if !unit.eq_ignore_ascii_case(b"bytes=") || len == 0 || members(list).count() > MAX_RANGES {
        return None;
    }
    let Some(mut ranges) =
        members(list).map(|text| parse_one(text, len)).collect::<Option<Vec<_>>>()
    else {
        return Some(Vec::new());
    };
    ranges.retain(|range| !range.is_empty());
    // Overlaps must not make a response many times the file's size.
    let total = ranges.iter().try_fold(0u64, |sum, range| sum.checked_add(range.end - range.start));
    (total? <= len).then_some(ranges)
}

fn parse_one(text: &[u8], len: u64) -> Option<Range<u64>> {
    let dash = text.iter().position(|&byte| byte == b'-')?;
    Some(match (text[..dash].trim_ascii(), text[dash + 1..].trim_ascii()) {
        ([], last) => len.saturating_sub(number(last)?)..len,
        (first, []) => number(first)?..len,
        (first, last) => number(first)?..len.min(number(last)?.saturating_add(1)),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranges_are_cut_to_the_file() {
        for (header, wanted) in [
            ("bytes=0-9", "Some([0..10])"),
            ("BYTES=90-, ,-5, 200-", "Some([90..100, 95..100])"),
            ("bytes=-999", "Some([0..100])"),
            ("bytes=99-99999999999999999999999", "Some([99..100])"),
            ("bytes=100-", "Some([])"),
            ("bytes=-0", "Some([])"),
            ("bytes=9-0", "Some([])"),
            ("bytes=0-9,+1-2", "Some([])"),
            ("bytes=0-,0-", "None"),
            ("lines=0-9", "None"),
        ] {
            assert_eq!(format!("{:?}", super::parse(header.as_bytes(), 100)), wanted, "{header}");
        }
    }
}
