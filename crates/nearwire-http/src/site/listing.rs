//! A directory as a page.

use std::fmt::Write;
use std::fs::Metadata;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::time::{Duration, UNIX_EPOCH};

use crate::disk::helpers::lock;
use crate::protocol::target::{encode, is_hidden};

/// A page says so if its directory has more.
const MAX_ENTRIES: usize = 50_000;
/// Longer listings are made one at a time, so that many requests cannot take all memory and CPUs.
const FEW_ENTRIES: usize = 1000;
/// The end of the year 9999.
const LAST_SECOND: i64 = 253_402_300_799;

const HEAD: &str = r#"<!doctype html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; font-family: system-ui, sans-serif }
h1, td:first-child { overflow-wrap: anywhere; white-space: pre-wrap }
th, td { padding: .2em 1.5em .2em 0; text-align: left }
tr > :nth-child(2) { text-align: right }
</style>
"#;

/// `describe` says what a name is, unless it cannot be served.
pub fn render(
    directory: OwnedFd,
    path: &[u8],
    describe: impl Fn(&[u8]) -> Option<Metadata>,
) -> rustix::io::Result<String> {
    static LONG_LISTING: Mutex<()> = Mutex::new(());
    let (mut entries, mut turn) = (Vec::new(), None);
    for entry in rustix::fs::Dir::new(directory)? {
        let name = entry?.file_name().to_bytes().to_vec();
        if !is_hidden(&name)
            && let Some(found) = describe(&name)
        {
            entries.push((found.is_file(), name, found.len(), found.mtime()));
        }
        if entries.len() > FEW_ENTRIES && turn.is_none() {
            turn = Some(lock(&LONG_LISTING));
        }
        if entries.len() > MAX_ENTRIES {
            break;
        }
    }
    let is_cut = entries.len() > MAX_ENTRIES;
    entries.truncate(MAX_ENTRIES);
    entries.sort_by_cached_key(|(is_file, name, ..)| {
        (*is_file, name.to_ascii_lowercase(), name.clone())
    });

    let title = escape(path);
    let mut page = format!("{HEAD}<title>Index of {title}</title>\n<h1>Index of {title}</h1>\n");
    if is_cut {
        page += "<p>This directory has over 50,000 entries, and only that many are shown.\n";
    }
    page += "<table>\n<tr><th>Name<th>Bytes<th>Modified\n";
    if path != b"/" {
        page += "<tr><td><a href=\"../\">../</a><td><td>\n";
    }
    for (is_file, name, len, modified) in entries {
        let (slash, len) = if is_file { ("", len.to_string()) } else { ("/", String::new()) };
        let modified = UNIX_EPOCH + Duration::from_secs(modified.clamp(0, LAST_SECOND) as u64);
        let (link, shown, date) = (encode(&name), escape(&name), httpdate::fmt_http_date(modified));
        let _ = writeln!(
            page,
            "<tr><td><a href=\"{link}{slash}\">{shown}{slash}</a><td>{len}<td>{}",
            &date[5..]
        );
    }
    Ok(page + "</table>\n")
}

fn escape(name: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(name).chars() {
        match character {
            '&' | '<' | '>' | '"' | '\'' => _ = write!(text, "&#{};", u32::from(character)),
            _ if character.is_control() => text.extend(character.escape_default()),
            _ => text.push(character),
        }
    }
    text
}
