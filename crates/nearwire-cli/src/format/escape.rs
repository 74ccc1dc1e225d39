//! Keeping a sender's text from steering a terminal.

/// Whether a terminal would act on a character: a control, or one that reorders or breaks its line.
pub fn is_special(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text in which each special character, except those in `kept`, is written as in Rust.
pub fn escape(text: &str, kept: &[char]) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_special(character) && !kept.contains(&character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}
