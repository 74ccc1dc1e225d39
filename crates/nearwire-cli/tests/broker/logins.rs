//! Each way to log in to a nats-server, and to trust it.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use nearwire::{Publisher, Subscriber};
use nkeys::KeyPair;
use serde_json::json;

use super::*;

fn publish(port: u16, options: &str) -> String {
    format!("nearwire pub 'nats://127.0.0.1:{port}/news?{options}' hi")
}

fn jwt(issuer: &KeyPair, subject: &KeyPair, mut nats: serde_json::Value) -> String {
    nats["version"] = 2.into();
    let claims = json!({"iss": issuer.public_key(), "sub": subject.public_key(), "nats": nats});
    let header = json!({"typ": "JWT", "alg": "ed25519-nkey"});
    let signed = [header, claims].map(|part| BASE64.encode(part.to_string())).join(".");
    format!("{signed}.{}", BASE64.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

/// A server whose operator has signed this account, in which a message has up to 5,000 bytes.
fn operator_mode(account: &KeyPair) -> String {
    let operator = KeyPair::new_operator();
    let limits = json!({"subs": -1, "conn": -1, "data": -1, "payload": 5000, "wildcards": true});
    format!(
        "operator: {}\nresolver: MEMORY\nresolver_preload: {{{}: {}}}",
        jwt(&operator, &operator, json!({"type": "operator"})),
        account.public_key(),
        jwt(&operator, account, json!({"type": "account", "limits": limits})),
    )
}

/// The file of a new user of the account.
fn creds(account: &KeyPair) -> String {
    let user = KeyPair::new_user();
    let jwt = jwt(account, &user, json!({"type": "user", "subs": -1, "data": -1, "payload": -1}));
    let seed = user.seed().unwrap();
    format!(
        "-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\nSUCH a note\n\n\
         -----BEGIN USER NKEY SEED-----\n{seed}\n------END USER NKEY SEED------\n"
    )
}

/// The text as editors save it.
fn variants(text: &str) -> [Vec<u8>; 4] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let wide = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    [text.into(), text.trim_end().into(), windows.into(), wide]
}

#[test]
fn a_creds_file_logs_in_and_the_accounts_own_limit_holds_from_the_first_message() {
    let (scratch, account) = (Scratch::new(), KeyPair::new_account());
    let (_server, port) = nats_server_with(&scratch, &operator_mode(&account));
    for bytes in variants(&creds(&account)) {
        let path = scratch.write("me@work.creds", bytes);
        let address = format!("nats://127.0.0.1:{port}/news?creds={}", path.display());
        let mut publisher = Publisher::open(address).unwrap();
        assert_eq!(publisher.send(&[0; 6000]).unwrap_err().kind(), ErrorKind::TooLarge);
        publisher.send(b"hi").unwrap();
        publisher.close().unwrap();
    }
    scratch.write("stranger.creds", creds(&KeyPair::new_account()));
    scratch.refuses(&publish(port, "creds=stranger.creds"), 1, "Authorization Violation");
    scratch.refuses(&publish(port, ""), 1, "?creds=PATH");
}

#[test]
fn a_renewed_file_is_used_for_the_next_connection_and_a_missing_one_is_not_missed() {
    let (scratch, mut account) = (Scratch::new(), KeyPair::new_account());
    let (mut server, port) = nats_server_with(&scratch, &operator_mode(&account));
    let at = |file| format!("nats://127.0.0.1:{port}/news?creds={}", scratch.path(file).display());
    scratch.write("sub.creds", creds(&account));
    let _subscriber = Subscriber::open(at("sub.creds")).unwrap();
    for is_renewed in [true, false] {
        if is_renewed {
            account = KeyPair::new_account();
            scratch.write("sub.creds", creds(&account));
        } else {
            std::fs::remove_file(scratch.path("sub.creds")).unwrap();
        }
        scratch.write("nats.conf", operator_mode(&account));
        drop(server);
        (server, _) = nats_server(&scratch, &format!("--config nats.conf -p {port}"));
        scratch.write("pub.creds", creds(&account));
        Publisher::open(at("pub.creds")).unwrap().wait_for_subscribers_timeout(1, TIMEOUT).unwrap();
    }
}

#[test]
fn a_seed_logs_in_and_a_wrong_file_is_named_but_not_quoted() {
    let (scratch, user) = (Scratch::new(), KeyPair::new_user());
    let settings = format!("authorization {{users: [{{nkey: {}}}]}}", user.public_key());
    let (_server, port) = nats_server_with(&scratch, &settings);
    let refusing = nats_server(&scratch, "--auth other");
    let seed = user.seed().unwrap();
    for bytes in variants(&format!("{seed}\n{}\n", user.public_key())) {
        scratch.write("user.nk", bytes);
        scratch.run(&publish(port, "nkey=user.nk"));
    }
    // A pipe is read once, however many servers are tried.
    let hosts = format!("127.0.0.1:{},127.0.0.1:{port}", refusing.1);
    scratch.run(&format!(
        "mkfifo pipe; cat user.nk >pipe & timeout 60 nearwire pub nats://{hosts}/news?nkey=pipe hi"
    ));
    scratch.write("other.nk", KeyPair::new_user().seed().unwrap());
    scratch.refuses(&publish(port, "nkey=other.nk"), 1, "Authorization Violation");
    scratch.write("public.nk", user.public_key());
    scratch.write("cut.nk", &seed[..40]);
    for (options, reason) in [
        ("nkey=public.nk", "\"public.nk\" of ?nkey has no user's seed"),
        ("nkey=cut.nk", "has a damaged seed"),
        ("nkey=missing.nk", "cannot read \"missing.nk\""),
        (&format!("nkey={seed}&tls=0"), "not the key itself"),
        ("nkey=/dev/zero", "larger than 16 MiB"),
        ("creds=user.nk", "give a seed alone as ?nkey=PATH"),
    ] {
        let said = scratch.run(&format!("{} 2>&1; test $? = 2", publish(port, options)));
        assert!(said.contains(reason) && !said.contains(&seed[..20]), "{said}");
    }
}

#[test]
fn a_client_certificate_logs_in() {
    let (scratch, elsewhere) = (Scratch::new(), Scratch::new());
    ["localhost", "me"].into_iter().for_each(|name| scratch.certify(name));
    elsewhere.certify("me");
    let flags = "--tlsverify --tlscert localhost.pem --tlskey localhost.key --tlscacert ca.pem";
    let (_server, port) = nats_server(&scratch, flags);
    scratch.run(&publish(port, "ca=ca.pem&cert=me.pem&key=me.key"));
    for bytes in variants(&scratch.run("cat me.key me.pem")) {
        scratch.write("both.pem", bytes);
        scratch.run(&publish(port, "ca=ca.pem&cert=both.pem"));
    }
    let stranger = format!("cert={0}.pem&key={0}.key", elsewhere.path("me").display());
    for (options, code, reason) in [
        ("", 1, "add ?cert=PATH&key=PATH"),
        (&stranger, 1, "TLS failed"),
        ("cert=me.pem", 2, "as ?key=PATH"),
        ("key=me.key", 2, "?key needs ?cert"),
        ("cert=me.key&key=me.pem", 2, "has no certificate"),
        ("cert=me.pem&key=localhost.key", 2, "does not go with ?cert"),
    ] {
        scratch.refuses(&publish(port, &format!("ca=ca.pem&{options}")), code, reason);
    }
}

#[test]
fn a_self_signed_certificate_is_trusted_only_for_itself_its_names_and_its_time() {
    let scratch = Scratch::new();
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own";
    for (name, ip) in [("own", "127.0.0.1"), ("other", "127.0.0.1"), ("misnamed", "127.0.0.2")] {
        let names = format!("-addext basicConstraints=CA:TRUE -addext subjectAltName=IP:{ip}");
        scratch.run(&format!("{new} {names} -keyout {name}.key -out {name}.pem"));
    }
    scratch
        .run("cp own.key old.key; openssl x509 -in own.pem -signkey own.key -days 0 -out old.pem");
    until("it to expire", || {
        scratch
            .command("openssl x509 -in old.pem -checkend 0")
            .output()
            .unwrap()
            .status
            .code()
            .filter(|&code| code == 1)
    });
    let serve =
        |name| nats_server(&scratch, &format!("--tls --tlscert {name}.pem --tlskey {name}.key"));
    let (_server, port) = serve("own");
    scratch.run(&publish(port, "ca=own.pem"));
    scratch.refuses(&publish(port, "ca=other.pem"), 1, "UnknownIssuer");
    let (_server, port) = serve("misnamed");
    scratch.refuses(&publish(port, "ca=misnamed.pem"), 1, "not valid for name");
    let (_server, port) = serve("old");
    // A certificate is valid through its last second.
    until("it to be refused", || {
        let said = scratch.command(&publish(port, "ca=old.pem")).output().unwrap().stderr;
        String::from_utf8_lossy(&said).contains("expired").then_some(())
    });
}

/// Ends TLS in front of the port in its argument, as a load balancer does.
const TLS_PROXY: &str = r#"
import asyncio, ssl, sys
async def carry(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()
async def serve(reader, writer):
    inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[1]))
    await asyncio.gather(carry(reader, inner_writer), carry(inner_reader, writer))
async def main():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("localhost.pem", "localhost.key")
    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context)
    print("port", server.sockets[0].getsockname()[1], file=sys.stderr, flush=True)
    await server.serve_forever()
asyncio.run(main())
"#;

#[test]
fn tls_can_come_first() {
    let scratch = Scratch::new();
    scratch.certify("localhost");
    let (_server, plain) = nats_server(&scratch, "");
    scratch.write("proxy.py", TLS_PROXY);
    let mut proxy = scratch.start(&format!("exec python3 proxy.py {plain}"));
    let port = proxy.port("port ", 0);
    let mut subscriber = Subscriber::open(format!("nats://127.0.0.1:{plain}/news")).unwrap();
    scratch.run(&publish(port, "ca=ca.pem&tls_first"));
    assert_eq!(*subscriber.recv_timeout(TIMEOUT).unwrap(), *b"hi");
    scratch.refuses(&publish(port, "ca=ca.pem&connect_timeout=1ms"), 1, "needs ?tls_first");
    scratch.refuses(&publish(plain, "ca=ca.pem&tls_first"), 1, "TLS failed");
}
