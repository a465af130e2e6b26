//! The preloaded library is compiled from this crate's source too.

fn main() {
    let folder = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets it");
    println!("cargo::metadata=source={folder}/src");
    println!("cargo::rerun-if-changed=build.rs");
}
