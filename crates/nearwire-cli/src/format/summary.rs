//! `--format summary`. It reads only headers, and so never unpickles.

use nearwire::array;
use nearwire::arrays::Arrays;
use nearwire::parts::{Kind, Parts};
use nearwire_wire::units::counted;

use super::escape::escape;
use super::table;

/// The most arrays, parts or columns that are listed.
const MOST_LISTED: usize = 64;
/// The most characters of a name, a record's type or metadata.
const LONGEST_TEXT: usize = 256;

pub fn line(message: &[u8]) -> String {
    contents(message).unwrap_or_else(|| size(message))
}

pub fn size(message: &[u8]) -> String {
    counted(message.len() as u64, "byte")
}

/// What a message holds, and its size. `None` for plain bytes, and for a header that is damaged.
pub fn contents(message: &[u8]) -> Option<String> {
    let contents = match array::Layout::read(message) {
        Ok((layout, _)) => format!("array {}", describe_array(&layout)),
        Err(_) => describe_parts(message)?,
    };
    Some(format!("{}, {}", escape(&contents, &[]), size(message)))
}

fn describe_parts(message: &[u8]) -> Option<String> {
    let parts = Parts::read(message).ok()?;
    Some(match parts.kind() {
        Kind::Object => "Python object".into(),
        Kind::Table => {
            let (columns, rows) = table::read(message, MOST_LISTED + 1)?;
            let columns = columns.iter().map(|(name, kind)| format!("{}: {kind}", shorten(name)));
            format!("table {{{}}}, {}", list(columns), counted(rows, "row"))
        }
        Kind::Arrays => {
            let arrays = Arrays::read(message).ok()?;
            let each = arrays
                .iter()
                .map(|(name, layout, _)| format!("{}: {}", shorten(name), describe_array(layout)));
            let meta = arrays.meta().map(|meta| format!(", meta {}", shorten(meta)));
            format!("arrays {{{}}}{}", list(each), meta.unwrap_or_default())
        }
        _ => format!("parts [{}]", list(parts.iter().map(|part| part.len().to_string()))),
    })
}

/// As NumPy prints them: `uint8 (1080, 1920, 3)`.
fn describe_array(layout: &array::Layout<'_>) -> String {
    let dtype = layout.dtype();
    let bits = 8 * layout.item_size() as u64;
    let name = match dtype.as_bytes() {
        b"|b1" => "bool".into(),
        [b'<' | b'|', b'i', b'0'..=b'9', ..] => format!("int{bits}"),
        [b'<' | b'|', b'u', b'0'..=b'9', ..] => format!("uint{bits}"),
        [b'<', b'f', b'0'..=b'9', ..] => format!("float{bits}"),
        [b'<', b'c', b'0'..=b'9', ..] => format!("complex{bits}"),
        _ => shorten(dtype),
    };
    let comma = if layout.shape().len() == 1 { "," } else { "" };
    format!("{name} ({}{comma})", list(layout.shape().iter().map(usize::to_string)))
}

fn list(mut items: impl Iterator<Item = String>) -> String {
    let mut listed: Vec<_> = items.by_ref().take(MOST_LISTED).collect();
    listed.extend(items.next().map(|_| "…".into()));
    listed.join(", ")
}

fn shorten(text: &str) -> String {
    match text.char_indices().nth(LONGEST_TEXT) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}
