//! Flags and the TOML file.

use super::*;

/// The example in the manual, on ports that are free.
fn example() -> String {
    let manual = include_str!("../../../../docs/serve.md");
    let example = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    example.replace("0.0.0.0:443", "127.0.0.1:0").replace("0.0.0.0:80", "127.0.0.1:0")
}

#[test]
fn the_manuals_example_works_however_it_was_saved() {
    let scratch = Scratch::new();
    for name in [
        "www/index.html",
        "www/404.html",
        "www/assets/a.js",
        "www/.well-known/proof",
        "app/index.html",
    ] {
        scratch.write(name, name);
    }
    ["example.com", "app.example.com"].iter().for_each(|name| scratch.certify(name));
    scratch.write("serve.toml", format!("\u{feff}{}", example().replace('\n', "\r\n")));
    // Its paths count from the file, wherever the server starts.
    let mut server = launch(&scratch, "cd www && exec nearwire serve --config ../serve.toml");
    let plain = server.process.port("http://127.0.0.1:", 0);
    let secure = server.process.port("https://127.0.0.1:", 0);
    let get = |host: &str, path: &str| {
        scratch.run(&format!("curl -sSi --cacert ca.pem --resolve {host}:{secure}:127.0.0.1 https://{host}:{secure}{path}"))
    };
    let (home, asset, missing) = (
        get("example.com", "/"),
        get("example.com", "/assets/a.js"),
        get("example.com", "/assets/b.js"),
    );
    assert!(home.starts_with("HTTP/2 200") && home.ends_with("www/index.html"), "{home}");
    assert!(
        [&home, &asset, &missing].iter().all(|reply| reply.contains("strict-transport-security"))
    );
    assert_eq!(
        [&home, &asset, &missing].map(|reply| reply.contains("immutable")),
        [false, true, false]
    );
    assert!(missing.starts_with("HTTP/2 404") && missing.ends_with("www/404.html"), "{missing}");
    assert!(get("app.example.com", "/any/page").ends_with("app/index.html"));

    let moved = Client::to(plain).get("/a%20b?c", "Host: example.com:80");
    assert_eq!(moved.header("location"), format!("https://example.com:{secure}/a%20b?c"));
    assert_eq!(Client::to(plain).get("/.well-known/proof", "").text(), "www/.well-known/proof");
    until("the log", || {
        fs::read_to_string(scratch.path("access.log")).ok().filter(|log| log.lines().count() == 6)
    });
    assert_eq!(server.process.output(), "");

    let flags = "--listen 127.0.0.1:0 --header 'Strict-Transport-Security: max-age=0'";
    let moved = launch(&scratch, &format!("exec nearwire serve --config serve.toml {flags}"));
    let reply =
        scratch.run(&format!("curl -sSi --cacert ca.pem https://127.0.0.1:{}/", moved.port));
    assert!(reply.contains("max-age=0") && !reply.contains("max-age=3"), "{reply}");
}

#[test]
fn a_host_is_chosen_by_its_name_and_keeps_to_its_own_root() {
    let scratch = site();
    ["wild", "exact", "site/inner"]
        .iter()
        .for_each(|name| _ = scratch.write(format!("{name}/index.html"), name));
    scratch.run("ln -s ../digits.txt site/inner/link; sleep 0.1");
    let hosts = "host = [
        { names = ['*.Example.com'], root = 'wild' },
        { root = 'site' },
        { names = ['www.example.com', '[::1]'], root = 'exact' },
        { names = ['inner'], root = 'site/inner' },
    ]";
    scratch.write("serve.toml", hosts);
    let server = launch(&scratch, "exec nearwire serve --config serve.toml --listen 127.0.0.1:0");
    let mut client = server.connect();
    for (host, text) in [
        ("a.b.EXAMPLE.com", "wild"),
        ("www.example.com.:1", "exact"),
        ("[::1]:1", "exact"),
        ("example.com", "home"),
    ] {
        assert_eq!(client.get("/", &format!("Host: {host}")).text(), text);
    }
    assert_eq!(client.get("http://inner/", "").text(), "site/inner");
    assert_eq!(
        [client.get("/inner/link", "").status, client.get("/link", "Host: inner").status],
        [200, 404]
    );
}

#[test]
fn flags_add_headers_and_the_private_key_is_never_served() {
    let scratch = Scratch::new();
    scratch.certify("localhost");
    let flags = "--cert localhost.pem --key localhost.key --listing --header 'Cache-Control: no-store' --header Vary:Origin";
    let server = launch(&scratch, &format!("exec nearwire serve --listen 127.0.0.1:0 {flags}"));
    let get = |path| {
        scratch.run(&format!(
            "curl -si --http1.1 --cacert ca.pem https://127.0.0.1:{}{path}",
            server.port
        ))
    };
    let reply = get("/localhost.pem");
    assert!(
        reply.contains("Cache-Control: no-store\r\nVary: Origin\r\n")
            && reply.contains("Vary: Accept-Enc")
    );
    scratch.run("cp localhost.key renewed && mv renewed localhost.key");
    assert!(get("/localhost.key").starts_with("HTTP/1.1 404"));
    assert!(get("/").contains("localhost.pem") && !get("/").contains("localhost.key"));
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let scratch = site();
    ["one", "two"].iter().for_each(|name| scratch.certify(name));
    let host = "[[host]]\nroot = 'site'\n";
    for (settings, error) in [
        ("\nthreds = 1".into(), ":2: unknown field `threds`"),
        ("threads = 0".into(), ":1: this must be from 1 to 1,024"),
        ("[limits]\n\nidle_timeout = 'soon'".into(), ":3: \"soon\" is not a duration"),
        ("[[listen]]\naddress = '80'".into(), ":2: write HOST:PORT"),
        ("[[host]]\nroot = 'missing'".into(), ":2: cannot serve \"missing\": No such file"),
        ("[[host]]\nlisting = true".into(), ":1: missing field `root`"),
        (format!("{host}{host}"), ":3: only one [[host]] can have no names"),
        (format!("{host}names = ['a:80']"), ":3: write a name in ASCII and without a port"),
        (format!("{host}fallback = '../x'"), ":3: this must be the path of a file under"),
        (format!("{host}headers.A = \"b\\nC: d\""), ":3: \"b\\nC: d\" cannot be a header"),
        (
            format!("{host}headers.Content-Length = '1'"),
            ":3: only the server can set content-length",
        ),
        (
            format!("{host}cert = 'one.pem'\nkey = 'two.key'"),
            ":3: \"two.key\" cannot be used with \"one.pem\"",
        ),
        (
            format!("{host}cert = 'one.key'\nkey = 'one.key'"),
            ":3: \"one.key\" is not a certificate",
        ),
    ] {
        let settings: String = settings;
        scratch.write("bad.toml", settings);
        scratch.refuses("nearwire serve --config bad.toml", 1, &format!("bad.toml{error}"));
    }
    let taken = serve(&scratch, "--threads 2");
    for (flags, code, error) in [
        ("--config none.toml", 1, "cannot read \"none.toml\""),
        ("site/index.html", 1, "Not a directory"),
        ("--listen 8080", 2, "write HOST:PORT"),
        ("--io select", 2, "is not auto, uring or epoll"),
        ("--header plain", 2, "as 'Name: value'"),
        ("--cert one.pem", 2, "--key"),
        (&format!("--threads 2 --listen 127.0.0.1:{}", taken.port), 1, "Address already in use"),
    ] {
        scratch.refuses(&format!("nearwire serve {flags}"), code, error);
    }
}
