//! The parts of a topic's address, and patterns for them.

/// An address, cut at the places that the library reads it at.
pub struct Parts<'a> {
    /// All before the name: `shm://`, or `nats://` with the credentials, the servers and a slash.
    pub start: &'a str,
    /// The `shm` name, or the subject.
    pub name: &'a str,
    /// What follows the `?`.
    pub options: &'a str,
}

impl<'a> Parts<'a> {
    pub fn of(address: &'a str) -> Self {
        let (rest, options) = address.split_once('?').unwrap_or((address, ""));
        let mut name_at = rest.find("://").map_or(0, |at| at + "://".len());
        if is_nats(rest) {
            let servers_at = rest.rfind('@').unwrap_or(name_at);
            name_at = rest[servers_at..].find('/').map_or(rest.len(), |at| servers_at + at + 1);
        }
        let (start, name) = rest.split_at(name_at);
        Self { start, name, options }
    }

    /// [`start`](Self::start) without credentials, and with its scheme in small letters.
    pub fn public_start(&self) -> String {
        let Some((scheme, rest)) = self.start.split_once("://") else { return String::new() };
        let servers = rest.rsplit_once('@').map_or(rest, |(_, servers)| servers);
        format!("{}://{servers}", scheme.to_lowercase())
    }

    /// The address without its options or credentials, as a recording has it.
    pub fn topic(&self) -> String {
        self.public_start() + self.name
    }

    /// The same address with another name.
    pub fn renamed(&self, name: &str) -> String {
        let mark = if self.options.is_empty() { "" } else { "?" };
        format!("{}{name}{mark}{}", self.start, self.options)
    }
}

fn is_nats(address: &str) -> bool {
    address.split_once("://").is_some_and(|(scheme, _)| scheme.eq_ignore_ascii_case("nats"))
}

/// Whether `text` fits a pattern in which `*` stands for any characters, or none.
pub fn matches(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    let skip_past = |text, piece| str::split_once(text, piece).map(|(_, after)| after);
    between.and_then(|text| middle.split('*').try_fold(text, skip_past)).is_some()
}

/// Text from a file or from the network, made safe for a terminal and of a readable length.
pub fn printable(text: &str) -> String {
    const MOST_CHARACTERS: usize = 200;
    let end = text.char_indices().nth(MOST_CHARACTERS).map_or(text.len(), |(at, _)| at);
    format!("{}{}", text[..end].escape_debug(), if end < text.len() { "…" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_has_no_options_or_credentials() {
        let topic = |address| Parts::of(address).topic();
        assert_eq!(topic("NATS://me:s/e@cret@a:1,b/x.y?tls"), "nats://a:1,b/x.y");
        assert_eq!(topic("shm://me@home/x?depth=1"), "shm://me@home/x");
        assert_eq!(topic("nats://secret@a"), "nats://a");
        assert_eq!(topic("/camera/image"), "/camera/image");
    }

    #[test]
    fn a_star_stands_for_any_characters() {
        for (pattern, text) in [("*", ""), ("a/*", "a/b/c"), ("*/raw", "a/raw"), ("a*b*c", "abbc")]
        {
            assert!(matches(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in [("a", "ab"), ("a/*", "a"), ("a*a", "a"), ("a*b*b", "ab")] {
            assert!(!matches(pattern, text), "{pattern} {text}");
        }
    }
}
