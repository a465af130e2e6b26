//! Compiles this crate a second time, as the shared library that the binary then carries.
//!
//! Cargo can't make one package's library a part of another's, so this calls the compiler itself.
//! The library links nothing, not even libc. Its symbols then have no versions, and it loads beside
//! any C library that has them.

use std::env;
use std::path::Path;
use std::process::Command;

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn compile(name: &str, source: &Path, output: &Path, more: &[&str]) {
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.arg(source.join("lib.rs")).arg("-o").arg(output);
    rustc.args([
        "--crate-name",
        name,
        "--edition=2024",
        "--target",
        &variable("TARGET"),
    ]);
    rustc.args([
        "-Copt-level=3",
        "-Ccodegen-units=1",
        "-Cpanic=abort",
        "--cap-lints=allow",
    ]);
    // A cancelled thread unwinds through the library's frames.
    rustc.arg("-Cforce-unwind-tables=yes").args(more);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    assert!(
        rustc.status().expect("rustc runs").success(),
        "{name} did not compile"
    );
    println!("cargo::rerun-if-changed={}", source.display());
}

fn main() {
    println!("cargo::rustc-check-cfg=cfg(as_library)");
    let out = variable("OUT_DIR");
    let frame = Path::new(&out).join("libshortwire_frame.rlib");
    let frame_source = variable("DEP_SHORTWIRE_FRAME_SOURCE");
    compile(
        "shortwire_frame",
        Path::new(&frame_source),
        &frame,
        &["--crate-type=rlib"],
    );
    let dependency = format!("--extern=shortwire_frame={}", frame.display());
    let as_library = [
        "--crate-type=cdylib",
        "--cfg=as_library",
        "-Clto=fat",
        "-Cstrip=debuginfo",
        "-Ctarget-feature=-crt-static",
        &dependency,
    ];
    compile(
        "shortwire_preload",
        Path::new("src"),
        &Path::new(&out).join("library.so"),
        &as_library,
    );
}
