//! The media type of a file, by its extension.

use std::collections::BTreeMap;

use http::HeaderValue;

use crate::protocol::response::text;

pub fn extension(path: &[u8]) -> Option<&str> {
    let name = path.rsplit(|&byte| byte == b'/').next()?;
    str::from_utf8(&name[name.iter().rposition(|&byte| byte == b'.')? + 1..]).ok()
}

/// The types that the settings have `given` come first.
pub fn media_type(path: &[u8], given: &BTreeMap<String, HeaderValue>) -> HeaderValue {
    let extension = extension(path).unwrap_or_default().to_ascii_lowercase();
    let known = registered(&extension).or_else(|| mime_guess::from_ext(&extension).first_raw());
    match (given.get(&extension), known) {
        (Some(given), _) => given.clone(),
        // XML names its own encoding.
        (_, Some(known)) if known.starts_with("text/") && known != "text/xml" => {
            text(format!("{known}; charset=utf-8"))
        }
        (_, known) => HeaderValue::from_static(known.unwrap_or("application/octet-stream")),
    }
}

/// IANA's types, where `mime_guess` has none or one from before the registration.
fn registered(extension: &str) -> Option<&'static str> {
    Some(match extension {
        "cer" => "application/pkix-cert",
        "cjs" | "mjs" => "text/javascript",
        "deb" => "application/vnd.debian.binary-package",
        "ico" => "image/vnd.microsoft.icon",
        "m3u8" => "application/vnd.apple.mpegurl",
        "m4a" => "audio/mp4",
        "m4s" => "video/iso.segment",
        "m4v" => "video/mp4",
        "map" => "application/json",
        "obj" => "model/obj",
        "otf" => "font/otf",
        "pem" => "application/pem-certificate-chain",
        "psd" => "image/vnd.adobe.photoshop",
        "rar" => "application/vnd.rar",
        "sql" => "application/sql",
        "sqlite" => "application/vnd.sqlite3",
        "stl" => "model/stl",
        "toml" => "application/toml",
        "ts" => "video/mp2t",
        "usdz" => "model/vnd.usdz+zip",
        "vcf" => "text/vcard",
        "woff" => "font/woff",
        "xml" => "application/xml",
        "xsl" | "xslt" => "application/xslt+xml",
        "yaml" | "yml" => "application/yaml",
        "zst" => "application/zstd",
        _ => return None,
    })
}
