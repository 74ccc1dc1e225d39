//! Keeps credentials out of errors and logs.

/// The schemes in whose names an `@` is an ordinary character, and ends no credentials.
const WITHOUT_USER_INFO: [&str; 7] = ["shm", "file", "fifo", "unix", "seqpacket", "dgram", "mq"];

/// Puts stars in the place of credentials, also in an address that is not valid.
pub fn redact(text: &str) -> String {
    let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
    let text = match rest.rsplit_once('@') {
        Some((_, rest)) if scheme.is_empty() => format!("***@{rest}"),
        Some((_, rest)) if !WITHOUT_USER_INFO.contains(&&*scheme.to_lowercase()) => {
            format!("{scheme}://***@{rest}")
        }
        _ => text.into(),
    };
    text.split_inclusive(['?', '&']).map(redact_auth).collect()
}

/// Hides the value if `part`, with its closing `&`, is the option `auth`.
fn redact_auth(part: &str) -> String {
    match part.get(..5).filter(|key| key.eq_ignore_ascii_case("auth=")) {
        Some(key) => format!("{key}***{}", if part.ends_with('&') { "&" } else { "" }),
        None => part.into(),
    }
}
