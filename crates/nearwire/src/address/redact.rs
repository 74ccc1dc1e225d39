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

/// Hides the value if `part`, with its closing `&`, is the option `auth` or has a key for its value.
fn redact_auth(part: &str) -> String {
    let is_secret = |&(key, value): &(&str, &str)| {
        key.eq_ignore_ascii_case("auth") || is_key(value.trim_end_matches('&'))
    };
    match part.split_once('=').filter(is_secret) {
        Some((key, _)) => format!("{key}=***{}", if part.ends_with('&') { "&" } else { "" }),
        None => part.into(),
    }
}

/// Whether this is an NKey's seed, a JWT or a PEM file's text, which people give in place of a path.
pub fn is_key(value: &str) -> bool {
    let is_seed =
        value.starts_with("SU") && value.trim().bytes().all(|it| it.is_ascii_alphanumeric());
    value.len() > 50 && (is_seed || value.starts_with("eyJ") || value.contains("-----BEGIN"))
}
