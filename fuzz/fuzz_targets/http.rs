//! No bytes from a client crash the server, reach a secret or break a line of the log, and how
//! they are split makes no difference to HTTP/1.
#![no_main]

use std::sync::LazyLock;

use nearwire_http::{Config, simulate};

const SECRET: &[u8] = b"the private text";
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

static PLACE: LazyLock<tempfile::TempDir> = LazyLock::new(|| {
    let place = tempfile::tempdir().unwrap();
    let path = |name: &str| place.path().join(name);
    std::fs::create_dir_all(path("r/d")).unwrap();
    for name in ["s", "r/.s"] {
        std::fs::write(path(name), SECRET).unwrap();
    }
    for (name, len) in
        [("r/index.html", 10), ("r/a", 100), ("r/a.gz", 20), ("r/e", 0), ("r/d/b", 70_000)]
    {
        std::fs::write(path(name), vec![b'x'; len]).unwrap();
    }
    for (link, to) in [("r/o", "../s"), ("r/u", ".."), ("r/i", "d")] {
        std::os::unix::fs::symlink(to, path(link)).unwrap();
    }
    place
});

fn config() -> Config {
    let mut config = Config::default();
    config.limits.header_size = 512;
    (config.hosts[0].root, config.hosts[0].listing) = (PLACE.path().join("r"), true);
    config
}

/// The status and the size in each line of the log.
fn check([output, log]: [Vec<u8>; 2]) -> Vec<String> {
    assert!(!output.windows(SECRET.len()).any(|window| window == SECRET));
    assert!(log.iter().all(|byte| matches!(byte, b' '..=b'~' | b'\n')));
    let outcome = |line: &str| {
        let fields: Vec<_> = line.split('"').collect();
        assert_eq!(fields.len(), 7);
        fields[2].to_owned()
    };
    String::from_utf8(log).unwrap().lines().map(outcome).collect()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let size = 1 + bytes.len() % 7;
    let whole = check(simulate(config(), false, [bytes]));
    // A line end makes a head that is not whole show its faults.
    if bytes.ends_with(b"\n") {
        assert_eq!(whole, check(simulate(config(), false, bytes.chunks(size))));
    }
    check(simulate(config(), true, [PREFACE].into_iter().chain(bytes.chunks(8 * size))));
});
