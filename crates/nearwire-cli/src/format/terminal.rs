//! `--format text`, on a terminal.

use super::escape::escape;
use super::summary;

/// How many bytes of a binary message are shown.
const SHOWN: usize = 64;

/// Text with its lines and tabs. Anything else is described, since a frame would fill the screen.
pub fn show(message: &[u8]) -> String {
    if let Some(text) = str::from_utf8(message).ok().filter(|text| !text.contains('\0')) {
        return escape(text, &['\n', '\t']);
    }
    if let Some(contents) = summary::contents(message) {
        return format!("<{contents}>");
    }
    let start = message[..message.len().min(SHOWN)].escape_ascii();
    let more = if message.len() > SHOWN { "…" } else { "" };
    format!("<{}: {start}{more}>", summary::size(message))
}
