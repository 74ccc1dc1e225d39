//! Nearwire's C API. cbindgen makes `include/nearwire.h` from these files, and `nearwire.hpp` wraps
//! that. So the comment on each `nw_` item is what a C programmer reads.
//!
//! A handle is a `Box` or a `pool::Box`, a pointer that may be null is an `Option`, and a pointer to
//! a place for a result is a `&mut MaybeUninit`. Every call trusts that a pointer that is not null is
//! what the header says it is.

#![allow(unsafe_code, non_camel_case_types)]

mod address;
#[cfg(test)]
mod allocation_tests;
mod arguments;
mod array;
mod arrays;
mod batch;
mod capabilities;
mod channel;
mod connection;
mod loan;
mod message;
mod names;
mod origin;
mod parts;
/// cbindgen:ignore
mod pool;
mod results;
mod service;
mod status;
mod stream;
mod topic;
mod unnamed;
mod wait_set;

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
        let mut generated = Vec::new();
        builder.generate().unwrap().write(&mut generated);
        let path = root.join("include/nearwire.h");
        if std::env::var_os("NEARWIRE_WRITE_HEADER").is_some() {
            std::fs::write(&path, &generated).unwrap();
        }
        assert!(
            std::fs::read(path).unwrap() == generated,
            "nearwire.h is stale; run NEARWIRE_WRITE_HEADER=1 cargo test -p nearwire-c"
        );
    }
}
