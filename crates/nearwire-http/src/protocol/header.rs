//! The syntax that header values share.

/// The members of a list header.
pub fn members(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
}

/// Parses a number of digits only, without a sign. One that is too large becomes `u64::MAX`.
pub fn number(digits: &[u8]) -> Option<u64> {
    let add = |sum: u64, digit: &u8| {
        digit.is_ascii_digit().then(|| sum.saturating_mul(10).saturating_add((digit - b'0').into()))
    };
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())
}
