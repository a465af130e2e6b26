//! The running kernel's type information: field offsets, tracepoints and enumerations
//! (Documentation/bpf/btf.rst).
//!
//! aya keeps its parsed types private, and the other readers are LGPL.

use std::collections::HashMap;
use std::{fs, io};

const MAGIC: u16 = 0xeb9f;
// The kinds of type: `BTF_KIND_*` in include/uapi/linux/btf.h.
const INT: u32 = 1;
const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FORWARD: u32 = 7;
const TYPEDEF: u32 = 8;
const VOLATILE: u32 = 9;
const CONST: u32 = 10;
const RESTRICT: u32 = 11;
const FUNC: u32 = 12;
const FUNC_PROTO: u32 = 13;
const VAR: u32 = 14;
const DATASEC: u32 = 15;
const FLOAT: u32 = 16;
const DECL_TAG: u32 = 17;
const TYPE_TAG: u32 = 18;
const ENUM64: u32 = 19;
/// Each of these only wraps another type.
const WRAPPERS: [u32; 5] = [TYPEDEF, VOLATILE, CONST, RESTRICT, TYPE_TAG];
/// Deeper than any real type, so that a damaged file can't loop.
const MAX_DEPTH: usize = 16;

#[derive(Clone, Copy)]
struct Type {
    name: u32,
    kind: u32,
    /// Its members or values, and where they start.
    count: usize,
    entries: usize,
    inner: u32,
}

pub struct Btf {
    bytes: Vec<u8>,
    strings: usize,
    /// By id, less one.
    types: Vec<Type>,
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

impl Btf {
    pub fn of_kernel() -> io::Result<Self> {
        Self::parse(fs::read("/sys/kernel/btf/vmlinux")?).ok_or(io::ErrorKind::InvalidData.into())
    }

    fn parse(bytes: Vec<u8>) -> Option<Self> {
        let header = |index: usize| word(&bytes, 4 * index).map(|value| value as usize);
        if !bytes.starts_with(&MAGIC.to_ne_bytes()) {
            return None;
        }
        let header_len = header(1)?;
        let mut at = header_len + header(2)?;
        let end = at + header(3)?;
        let strings = header_len + header(4)?;
        let mut types = Vec::new();
        while at < end {
            let info = word(&bytes, at + 4)?;
            let kind = info >> 24 & 0x7f;
            let count = (info & 0xff_ffff) as usize;
            types.push(Type {
                name: word(&bytes, at)?,
                kind,
                count,
                entries: at + 12,
                inner: word(&bytes, at + 8)?,
            });
            let trailing_bytes = match kind {
                INT | VAR | DECL_TAG => 4,
                ARRAY => 12,
                STRUCT | UNION | DATASEC | ENUM64 => 12 * count,
                ENUM | FUNC_PROTO => 8 * count,
                POINTER | FORWARD | TYPEDEF | VOLATILE | CONST | RESTRICT => 0,
                FUNC | FLOAT | TYPE_TAG => 0,
                // The size of a newer kind is unknown. The types before it are still good.
                _ => break,
            };
            at += 12 + trailing_bytes;
        }
        Some(Self {
            bytes,
            strings,
            types,
        })
    }

    fn text(&self, offset: u32) -> &[u8] {
        let rest = self
            .bytes
            .get(self.strings + offset as usize..)
            .unwrap_or_default();
        rest.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    fn named<'a>(&'a self, kind: u32, name: &'a str) -> impl Iterator<Item = (u32, &'a Type)> {
        (1..).zip(&self.types).filter(move |(_, found)| {
            found.kind == kind && self.text(found.name) == name.as_bytes()
        })
    }

    /// The id by which a program attaches to a tracepoint, if the kernel has it.
    pub fn tracepoint(&self, name: &str) -> Option<u32> {
        self.named(TYPEDEF, &format!("btf_trace_{name}"))
            .next()
            .map(|(id, _)| id)
    }

    /// The offset in bytes of a field such as `sock.__sk_common.skc_num`.
    pub fn offset(&self, path: &str) -> Option<u32> {
        let (structure, fields) = path.split_once('.')?;
        self.named(STRUCT, structure).find_map(|(mut id, _)| {
            let mut total = 0u32;
            for field in fields.split('.') {
                let (offset, inner) = self.member(id, field, MAX_DEPTH)?;
                total = total.saturating_add(offset);
                id = inner;
            }
            Some(total)
        })
    }

    /// The offset and type of a member, also inside nameless structures and unions.
    fn member(&self, id: u32, name: &str, depth: usize) -> Option<(u32, u32)> {
        let found = self.types.get((id as usize).checked_sub(1)?)?;
        let depth = depth.checked_sub(1)?;
        if WRAPPERS.contains(&found.kind) {
            return self.member(found.inner, name, depth);
        }
        if !matches!(found.kind, STRUCT | UNION) {
            return None;
        }
        (0..found.count).find_map(|index| {
            let at = found.entries + 12 * index;
            let label = self.text(word(&self.bytes, at)?);
            let inner = word(&self.bytes, at + 4)?;
            let offset = (word(&self.bytes, at + 8)? & 0xff_ffff) / 8;
            if label.is_empty() {
                let (within, id) = self.member(inner, name, depth)?;
                return Some((offset + within, id));
            }
            (label == name.as_bytes()).then_some((offset, inner))
        })
    }

    /// The names of an enumeration, by value.
    pub fn enumeration(&self, name: &str) -> HashMap<u32, String> {
        let candidates = self.named(ENUM, name).map(|(_, found)| found);
        let Some(largest) = candidates.max_by_key(|found| found.count) else {
            return HashMap::new();
        };
        let entry = |index: usize| {
            let at = largest.entries + 8 * index;
            let label = self.text(word(&self.bytes, at)?);
            let value = word(&self.bytes, at + 4)?;
            Some((value, String::from_utf8_lossy(label).into_owned()))
        };
        (0..largest.count).map_while(entry).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `struct outer { int a; union { int b; }; }` with `b` at byte 8, and `enum e { b = 7 }`.
    fn sample() -> Vec<u8> {
        let types = [
            &[0, 1 << 24, 4, 32][..],
            &[0, UNION << 24 | 1, 4, 9, 1, 0],
            &[1, STRUCT << 24 | 2, 12, 7, 1, 0, 0, 2, 64],
            &[11, ENUM << 24 | 1, 4, 9, 7],
        ]
        .concat();
        let length = 4 * types.len() as u32;
        let words = [MAGIC.into(), 24, 0, length, length, 13]
            .into_iter()
            .chain(types);
        words
            .flat_map(u32::to_le_bytes)
            .chain(*b"\0outer\0a\0b\0e\0")
            .collect()
    }

    #[test]
    fn finds_fields_in_nameless_unions_and_enumerations() {
        let btf = Btf::parse(sample()).unwrap();
        assert_eq!(
            ["outer.a", "outer.b", "outer.c", "outer.a.b"].map(|path| btf.offset(path)),
            [Some(0), Some(8), None, None]
        );
        assert_eq!(btf.enumeration("e"), HashMap::from([(7, "b".into())]));
    }

    #[test]
    fn no_damaged_byte_or_cut_panics() {
        let whole = sample();
        for at in 0..whole.len() {
            let changed = [0, 2, 3, 0x80, 0xff]
                .map(|byte| [&whole[..at], &[byte], &whole[at + 1..]].concat());
            for btf in changed
                .into_iter()
                .chain([whole[..at].to_vec()])
                .filter_map(Btf::parse)
            {
                assert!(
                    btf.offset("outer.c").is_none() && btf.enumeration("e").len() < whole.len()
                );
            }
        }
    }
}
