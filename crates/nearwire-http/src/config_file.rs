//! The TOML form of a [`Config`].

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use nearwire_net::settings::{File, Size, Spanned, Time};
use serde::Deserialize;

use crate::config::{AccessLog, Config, Headers, Host, Listen, header_value};

type Text = Spanned<String>;
type Table = BTreeMap<String, Text>;

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
struct TopTable {
    threads: Option<Spanned<usize>>,
    io: Option<Text>,
    access_log: Option<Text>,
    listen: Vec<Spanned<ListenTable>>,
    host: Vec<Spanned<HostTable>>,
    limits: LimitsTable,
    cache: CacheTable,
    types: Table,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListenTable {
    address: Text,
    #[serde(default)]
    tls: bool,
    #[serde(default)]
    redirect_to_https: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HostTable {
    #[serde(default)]
    names: Vec<Text>,
    root: Text,
    index: Option<Vec<Text>>,
    listing: Option<bool>,
    precompressed: Option<bool>,
    fallback: Option<Text>,
    not_found: Option<Text>,
    cert: Option<Text>,
    key: Option<Text>,
    #[serde(default)]
    headers: Table,
    #[serde(default)]
    path: Vec<PathTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PathTable {
    prefix: Text,
    headers: Table,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
struct LimitsTable {
    connections: Option<Spanned<usize>>,
    header_size: Option<Spanned<Size>>,
    header_timeout: Option<Spanned<Time>>,
    idle_timeout: Option<Spanned<Time>>,
    send_timeout: Option<Spanned<Time>>,
    stop_timeout: Option<Spanned<Time>>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
struct CacheTable {
    enabled: Option<bool>,
    memory: Option<Spanned<Size>>,
    largest_file: Option<Spanned<Size>>,
    descriptors: Option<Spanned<usize>>,
}

impl Config {
    /// Reads a TOML file, whose paths count from its own directory. An error gives the line. If it
    /// has no `[[host]]`, neither has the result.
    pub fn load(path: &Path) -> io::Result<Self> {
        let file = File::read(path)?;
        let mut config = Self::default();
        let top: TopTable = file.parse()?;
        file.set(&mut config.threads, &top.threads, 1..=1024)?;
        if let Some(io) = &top.io {
            config.io = io.get_ref().parse().map_err(|why| file.error(io, why))?;
        }
        config.access_log = match &top.access_log {
            Some(word) if word.get_ref().eq_ignore_ascii_case("off") => AccessLog::Off,
            Some(path) if path.get_ref() != "-" => AccessLog::File(file.path(path)),
            _ => AccessLog::Stdout,
        };
        for (extension, kind) in &top.types {
            let kind = header_value(kind.get_ref()).map_err(|why| file.error(kind, why))?;
            config.types.insert(extension.trim_start_matches('.').to_ascii_lowercase(), kind);
        }
        config.hosts.clear();
        for table in &top.host {
            let host = host(&file, table, &config.hosts)?;
            config.hosts.push(host);
        }
        if !top.listen.is_empty() {
            let each = top.listen.iter().map(|table| listen(&file, table, &top));
            config.listen = each.collect::<io::Result<_>>()?;
        }

        let (limits, given) = (&mut config.limits, &top.limits);
        let time = Duration::from_millis(10)..=Duration::from_secs(86_400);
        file.set(&mut limits.connections, &given.connections, 1..=16_000_000)?;
        file.set(&mut limits.header_size, &given.header_size, 256..=1 << 20)?;
        file.set(&mut limits.header_timeout, &given.header_timeout, time.clone())?;
        file.set(&mut limits.idle_timeout, &given.idle_timeout, time.clone())?;
        file.set(&mut limits.send_timeout, &given.send_timeout, time.clone())?;
        file.set(&mut limits.stop_timeout, &given.stop_timeout, Duration::ZERO..=*time.end())?;

        let (cache, given) = (&mut config.cache, &top.cache);
        cache.enabled = given.enabled.unwrap_or(cache.enabled);
        file.set(&mut cache.memory, &given.memory, 0..=usize::MAX)?;
        file.set(&mut cache.largest_file, &given.largest_file, 0..=16 << 20)?;
        file.set(&mut cache.descriptors, &given.descriptors, 0..=1_000_000)?;
        Ok(config)
    }
}

fn listen(file: &File, table: &Spanned<ListenTable>, top: &TopTable) -> io::Result<Listen> {
    let ListenTable { ref address, tls, redirect_to_https } = *table.get_ref();
    nearwire_net::host_and_port(address.get_ref()).map_err(|why| file.error(address, why))?;
    if redirect_to_https && (tls || top.listen.iter().all(|other| !other.get_ref().tls)) {
        return Err(file.error(table, "redirect_to_https needs the tls on another [[listen]]"));
    }
    Ok(Listen { tls, redirect_to_https, ..Listen::new(address.get_ref()) })
}

fn host(file: &File, table: &Spanned<HostTable>, earlier: &[Host]) -> io::Result<Host> {
    let given = table.get_ref();
    let mut host = Host::new(file.path(&given.root));
    host.check_root().map_err(|why| file.error(&given.root, why))?;
    for name in &given.names {
        let lower = name.get_ref().trim().trim_end_matches('.').to_ascii_lowercase();
        let plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let is_ipv6 = lower.starts_with('[') && lower.ends_with(']');
        if !is_ipv6 && (lower.is_empty() || !lower.trim_start_matches("*.").chars().all(plain)) {
            return Err(file.error(
                name,
                "write a name in ASCII and without a port, such as example.com or *.example.com",
            ));
        }
        if earlier.iter().any(|other| other.names.contains(&lower)) {
            return Err(file.error(name, format!("an earlier [[host]] has the name {lower}")));
        }
        host.names.push(lower);
    }
    if host.names.is_empty() && earlier.iter().any(|other| other.names.is_empty()) {
        return Err(file.error(table, "only one [[host]] can have no names"));
    }
    let inside = |name: &Text| {
        let path = name.get_ref().trim_start_matches('/');
        match path.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains('\0')) {
            true => Ok(path.to_owned()),
            false => Err(file.error(name, "this must be the path of a file under the root")),
        }
    };
    if let Some(index) = &given.index {
        host.index = index.iter().map(inside).collect::<io::Result<_>>()?;
    }
    host.fallback = given.fallback.as_ref().map(inside).transpose()?;
    host.not_found = given.not_found.as_ref().map(inside).transpose()?;
    host.listing = given.listing.unwrap_or(host.listing);
    host.precompressed = given.precompressed.unwrap_or(host.precompressed);
    match (&given.cert, &given.key) {
        (Some(cert), Some(key)) => host
            .load_certificate(&file.path(cert), &file.path(key))
            .map_err(|why| file.error(cert, why))?,
        (Some(one), None) | (None, Some(one)) => {
            return Err(file.error(one, "give both cert and key"));
        }
        (None, None) => {}
    }
    host.headers = headers(file, &given.headers)?;
    for PathTable { prefix, headers: table } in &given.path {
        if !prefix.get_ref().starts_with('/') {
            return Err(file.error(prefix, "a prefix starts with /"));
        }
        host.paths.push((prefix.get_ref().clone(), headers(file, table)?));
    }
    Ok(host)
}

fn headers(file: &File, table: &Table) -> io::Result<Headers> {
    let mut headers = Headers::default();
    for (name, value) in table {
        headers.add(name, value.get_ref()).map_err(|why| file.error(value, why))?;
    }
    Ok(headers)
}
