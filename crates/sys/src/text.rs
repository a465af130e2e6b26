//! Names as the kernel gives them, which are bytes.

use std::ffi::OsStr;

/// Bytes that are not UTF-8 become `\xNN`, so that two such names stay different.
pub fn from_bytes(bytes: &[u8]) -> String {
    if let Ok(text) = str::from_utf8(bytes) {
        return text.to_owned();
    }
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text += &chunk.valid().replace('\\', "\\\\");
        text += &chunk.invalid().escape_ascii().to_string();
    }
    text
}

/// A name in a C buffer, which ends at the first NUL.
pub fn from_buffer(bytes: &[u8]) -> String {
    from_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or_default())
}

pub fn from_os(name: impl AsRef<OsStr>) -> String {
    from_bytes(name.as_ref().as_encoded_bytes())
}

#[cfg(test)]
#[test]
fn names_that_are_not_utf8_stay_apart() {
    let names: [&[u8]; 3] = [b"a\xff\xfe", b"a\\xff\xfe", "µ\\".as_bytes()];
    assert_eq!(
        names.map(from_bytes),
        ["a\\xff\\xfe", "a\\\\xff\\xfe", "µ\\"]
    );
}
