//! Text as editors save it: UTF-8 with or without a byte-order mark, or UTF-16 with one.

/// What some editors put at the start of a file. It is for input that cannot be decoded as a whole
/// file: text that has been decoded elsewhere, or a stream of lines that may hold any bytes.
pub const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Decodes a file's bytes, and drops its byte-order mark.
#[cfg(feature = "encoding")]
pub fn decode(bytes: &[u8]) -> Result<String, Malformed> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(Malformed { lossy: text.into_owned(), encoding: encoding.name() });
    }
    Ok(text.into_owned())
}

/// Bytes that are not valid in their encoding. It prints as the line of the first, and the remedy.
#[derive(Debug)]
pub struct Malformed {
    /// The text, with U+FFFD in place of each sequence that is not valid.
    pub lossy: String,
    encoding: &'static str,
}

impl std::fmt::Display for Malformed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let valid = self.lossy.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let line = valid.split('\n').count();
        write!(f, "line {line} is not {}; save the file as UTF-8", self.encoding)
    }
}

impl std::error::Error for Malformed {}

#[cfg(all(test, feature = "encoding"))]
mod tests {
    use super::*;

    #[test]
    fn malformed_text_names_its_line_and_keeps_the_rest() {
        for (bytes, encoding) in
            [(&b"\xef\xbb\xbfa\n\xe9b"[..], "UTF-8"), (b"\xff\xfea\0\n\0\0\xdcb\0", "UTF-16LE")]
        {
            let error = decode(bytes).unwrap_err();
            assert_eq!(error.lossy, "a\n\u{fffd}b");
            assert!(error.to_string().starts_with(&format!("line 2 is not {encoding};")));
        }
    }
}
