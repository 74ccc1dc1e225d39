//! curl, Chromium and h2spec.

use super::*;

const TLS: &str = "--cert localhost.pem --key localhost.key";

/// A place whose site is what `cargo doc` makes of one of the crates.
fn documentation() -> Scratch {
    let (scratch, target) = (Scratch::new(), concat!(env!("CARGO_TARGET_TMPDIR"), "/site"));
    let (cargo, here) = (env!("CARGO"), env!("CARGO_MANIFEST_DIR"));
    scratch.run(&format!(
        "(cd '{here}' && '{cargo}' doc --offline --no-deps -p nearwire-wire --target-dir '{target}') && cp -r '{target}/doc' site"
    ));
    scratch.certify("localhost");
    scratch
}

/// The page at `url` once its scripts have run.
fn browse(scratch: &Scratch, url: &str) -> String {
    let sandbox = if rustix::process::geteuid().is_root() { "--no-sandbox" } else { "" };
    scratch.run(&format!(
        "HOME=$PWD timeout 120 \"${{CHROMIUM:-chromium}}\" {sandbox} --headless --disable-gpu --no-first-run \
        --disable-background-networking --disable-component-update --disable-sync --disable-dev-shm-usage \
        --no-proxy-server --ignore-certificate-errors --user-data-dir=\"$(mktemp -d -p .)\" \
        --virtual-time-budget=20000 --dump-dom '{url}'"
    ))
}

#[test]
fn curl_and_chromium_load_a_real_site() {
    let scratch = documentation();
    for (flags, scheme, curl, version) in [
        ("--io epoll", "http", "", "HTTP/1.1"),
        (TLS, "https", "--http1.1 --tls-max 1.2", "HTTP/1.1"),
        (TLS, "https", "--http2 --parallel", "HTTP/2.0"),
    ] {
        let server = serve(&scratch, flags);
        let base = format!("{scheme}://127.0.0.1:{}", server.port);
        let files = scratch.run("cd site; find . -type f -not -name '.*' -printf '%P\\n'");
        let each = files.lines().map(|file| format!("url = {base}/{file}\noutput = copy/{file}\n"));
        scratch.write("list", each.collect::<String>());
        scratch.run(&format!("rm -rf copy; curl -sSf {curl} --cacert ca.pem --create-dirs -K list && diff -r -x '.*' site copy"));
        let count = files.lines().count();
        until("the log", || {
            (server.process.output().matches(&format!("{version}\" 200 ")).count() == count)
                .then_some(())
        });
        if curl.contains("http1.1") {
            continue;
        }

        // The redirect, the index file, and scripts that fill the side bar.
        let page = browse(&scratch, &format!("{base}/nearwire_wire/frame"));
        assert!(
            page.contains("struct.Decoder.html") && page.contains("../units/index.html"),
            "{page}"
        );
        let log = until("the browser's requests", || {
            let log = server.process.output();
            let browsers: String = log.lines().filter(|line| line.contains("Chrome")).collect();
            let has = |kind| browsers.contains(&format!("{kind} {version}\" 200"));
            [".css", ".js", ".woff2"].into_iter().all(has).then_some(browsers)
        });
        assert!(log.contains("\" 301 ") && !log.contains("\" 4") && !log.contains("\" 5"), "{log}");
    }
}

#[test]
fn names_in_a_listing_stay_text_and_their_links_work() {
    let (scratch, directory) = (Scratch::new(), "<img src=x onerror=document.title=1>");
    let names = [
        "<script>document.title=1<\\script>",
        "\"><b>",
        "a&amp;b",
        "a#b?c",
        "javascript:x",
        "é 100%",
    ];
    names.iter().for_each(|name| _ = scratch.write(format!("site/{directory}/{name}"), name));
    scratch.write(format!("site/{directory}/.hidden"), "");
    let check = format!(
        "<meta charset=utf-8><iframe src='/{}/'></iframe><script>onload = async () => {{
            const page = frames[0].document, links = [...page.links].slice(1);
            const fits = async link => await (await fetch(link.href)).text() == link.textContent;
            const results = await Promise.all(links.map(fits));
            document.body.textContent = `${{results}} ${{page.querySelectorAll('img,script,b').length}} ${{page.title.length}}`;
        }}</script>",
        directory.replace(' ', "%20")
    );
    scratch.write("site/check.html", check);
    let server = serve(&scratch, "--listing");
    let page = browse(&scratch, &format!("http://127.0.0.1:{}/check.html", server.port));
    let wanted = format!("{} 0 {}", ["true"; 6].join(","), format!("Index of /{directory}/").len());
    assert!(page.contains(&wanted), "{page}");
}

#[test]
fn h2spec_passes() {
    let scratch = site();
    scratch.certify("localhost");
    for io in BACKENDS {
        let server = serve(&scratch, &format!("{TLS} --quiet --io {io}"));
        let line = format!(
            "{} --tls --insecure --timeout 10 -P /digits.txt -p {}",
            go_program("h2spec").display(),
            server.port
        );
        let printed = scratch.run(&line);
        assert!(printed.contains("145 tests, 145 passed, 0 skipped, 0 failed"), "{printed}");
    }
}

#[test]
fn many_streams_of_large_files_all_arrive() {
    let scratch = site();
    scratch.write("site/large", noise(300_000));
    scratch.certify("localhost");
    let server = serve(&scratch, &format!("{TLS} --quiet"));
    // Small windows make every stream wait for flow control.
    for windows in ["", "-w 14 -W 16"] {
        let printed = scratch.run(&format!(
            "h2load -n 600 -c 3 -m 100 {windows} https://127.0.0.1:{}/large",
            server.port
        ));
        assert!(
            printed.contains("600 succeeded") && printed.contains("(180000000) data"),
            "{printed}"
        );
        assert!(printed.contains("Server Temp Key: X25519"), "{printed}");
    }
}
