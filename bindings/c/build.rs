//! Names the shared library as CMake installs it. The number changes only if the ABI breaks.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnearwire.so.0");
}
