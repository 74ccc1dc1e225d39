//! Which precompressed forms a client takes.

use super::header::members;

/// A content coding, and the end of its file's name.
pub type Coding = (&'static str, &'static str);

const BROTLI: Coding = ("br", ".br");
const GZIP: Coding = ("gzip", ".gz");

/// Those that an `Accept-Encoding` likes at least as well as the plain file, best first.
pub fn accepted(list: &[u8]) -> impl Iterator<Item = Coding> + use<> {
    let of = |name| weight(list, name).or_else(|| weight(list, "*"));
    let plain = of("identity").unwrap_or(0.0);
    let mut codings = [BROTLI, GZIP].map(|coding| (of(coding.0).unwrap_or(0.0), coding));
    codings.sort_by(|a, b| b.0.total_cmp(&a.0));
    let liked = move |(weight, coding)| (weight > 0.0 && weight >= plain).then_some(coding);
    codings.into_iter().filter_map(liked)
}

fn weight(list: &[u8], name: &str) -> Option<f32> {
    members(list).find_map(|member| {
        let mut parts = member.split(|&byte| byte == b';').map(<[u8]>::trim_ascii);
        parts.next().filter(|coding| coding.eq_ignore_ascii_case(name.as_bytes()))?;
        Some(match parts.next() {
            Some([b'q' | b'Q', b'=', number @ ..]) => {
                str::from_utf8(number).ok().and_then(|number| number.parse().ok()).unwrap_or(0.0)
            }
            _ => 1.0,
        })
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn weights_decide_and_brotli_wins_a_tie() {
        for (list, wanted) in [
            ("gzip, deflate, BR", "br gzip"),
            ("br;q=0.5, gzip ; q=0.8", "gzip br"),
            ("*, br;q=0", "gzip"),
            ("gzip;q=0.5, identity", ""),
            ("brotli, gzip;q=x", ""),
            ("", ""),
        ] {
            let names: Vec<_> = super::accepted(list.as_bytes()).map(|coding| coding.0).collect();
            assert_eq!(names.join(" "), wanted, "{list}");
        }
    }
}
