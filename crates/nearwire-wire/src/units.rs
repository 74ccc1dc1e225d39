//! Sizes and durations as people type and read them.

use std::time::Duration;

/// Parses `4096`, `64KiB`, `1.5 MB` or `4m`, in any letter case. `KB`, `MB` and `GB` count in
/// thousands; `KiB`, `MiB`, `GiB` and the bare letters count in 1,024s.
pub fn parse_size(text: &str) -> Result<usize, String> {
    const UNITS: &[(&[&str], u64)] = &[
        (&["", "b"], 1),
        (&["k", "kib"], 1 << 10),
        (&["m", "mib"], 1 << 20),
        (&["g", "gib"], 1 << 30),
        (&["kb"], 1_000),
        (&["mb"], 1_000_000),
        (&["gb"], 1_000_000_000),
    ];
    scale(text, UNITS)
        .and_then(|bytes| usize::try_from(bytes).ok())
        .ok_or_else(|| format!("{text:?} is not a size such as 512, 64KiB or 4MiB"))
}

/// Parses `5s`, `250ms` or `1.5 min`, in any letter case. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const UNITS: &[(&[&str], u64)] = &[
        (&["ns"], 1),
        (&["us", "µs", "μs"], 1_000),
        (&["ms"], 1_000_000),
        (&["", "s", "sec"], 1_000_000_000),
        (&["m", "min"], 60_000_000_000),
        (&["h"], 3_600_000_000_000),
    ];
    scale(text, UNITS)
        .map(Duration::from_nanos)
        .ok_or_else(|| format!("{text:?} is not a duration such as 250ms, 5s or 2min"))
}

/// The number in `text` times its unit's factor, if that is a whole number.
fn scale(text: &str, units: &[(&[&str], u64)]) -> Option<u64> {
    let text = text.trim().to_lowercase();
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let (_, factor) = units.iter().find(|(names, _)| names.contains(&unit.trim_start()))?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    // The arithmetic is exact: 1.5k is 15 times 1,024, divided by 10.
    let all_digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let scaled = all_digits.checked_mul((*factor).into())?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    if scaled.is_multiple_of(divisor) { (scaled / divisor).try_into().ok() } else { None }
}

/// Writes a size exactly, in the largest unit that divides it: `64 KiB`, `1,032 B`.
pub fn format_size(bytes: usize) -> String {
    let (unit, shift) = [("GiB", 30), ("MiB", 20), ("KiB", 10)]
        .into_iter()
        .find(|&(_, shift)| bytes > 0 && bytes.trailing_zeros() >= shift)
        .unwrap_or(("B", 0));
    format!("{} {unit}", format_count((bytes >> shift) as u64))
}

/// Writes a number with commas between its thousands.
pub fn format_count(count: u64) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", format_count(count / 1000), count % 1000),
    }
}

/// A number with its noun, as in "1 message" and "2,000 messages".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", format_count(count), if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_any_letter_case() {
        for text in ["4MiB", "4mib", "4MIB", " 4 M\r", "4096k", "4194304", "4.0MiB"] {
            assert_eq!(parse_size(text), Ok(4 << 20), "{text}");
        }
        assert_eq!(parse_size("1.5kB"), Ok(1500));
    }

    #[test]
    fn what_is_not_a_size_is_quoted_in_the_error() {
        for text in ["", ".", "-1", "1.5", "1.2.3k", "4 MiBs", "1e3", "99999999999999999999G"] {
            assert!(parse_size(text).unwrap_err().contains(&format!("{text:?}")));
        }
    }

    #[test]
    fn durations_are_read_in_any_letter_case() {
        for text in ["1.5s", "1500MS", "1.5", "0.025Min", "1500000µs"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        assert!(parse_duration("soon").is_err());
    }

    #[test]
    fn sizes_are_written_exactly() {
        let written = [0, 1032, 64 << 10, (1 << 30) + 1].map(format_size);
        assert_eq!(written, ["0 B", "1,032 B", "64 KiB", "1,073,741,825 B"]);
    }
}
