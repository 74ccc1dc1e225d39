//! Nearwire's C API. `include/nearwire.h` is made from these files, and `nearwire.hpp` wraps it.
//!
//! A handle is a `Box`, and a pointer that may be null is an `Option`. Every call trusts that a
//! pointer that is not null is what the header says it is.

#![allow(unsafe_code, non_camel_case_types)]

mod arguments;
mod array;
mod channel;
mod message;
mod service;
mod status;
mod stream;
mod topic;
mod unnamed;

/// The library's version, such as "1.2.3".
#[unsafe(no_mangle)]
extern "C" fn nw_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_header_is_what_cbindgen_writes() {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
        let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
        let builder =
            cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
        let (mut made, path) = (Vec::new(), root.join("include/nearwire.h"));
        builder.generate().unwrap().write(&mut made);
        if std::env::var_os("NEARWIRE_WRITE_HEADER").is_some() {
            std::fs::write(&path, &made).unwrap();
        }
        assert!(
            std::fs::read(path).unwrap() == made,
            "nearwire.h is stale; run NEARWIRE_WRITE_HEADER=1 cargo test -p nearwire-c"
        );
    }
}
