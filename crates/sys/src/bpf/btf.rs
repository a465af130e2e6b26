//! The running kernel's type information: field offsets, tracepoints and enumerations
//! (Documentation/bpf/btf.rst).
//!
//! aya keeps its parsed types private, and the other readers are LGPL.

use std::collections::HashMap;
use std::{fs, io};

const MAGIC: u16 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
/// Typedef, volatile, const, restrict and a type tag: each only wraps another type.
const WRAPPERS: [u32; 5] = [TYPEDEF, 9, 10, 11, 18];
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
        let mut at = header(1)? + header(2)?;
        let (end, strings) = (at + header(3)?, header(1)? + header(4)?);
        let mut types = Vec::new();
        while at < end {
            let info = word(&bytes, at + 4)?;
            let (kind, count) = (info >> 24 & 0x7f, (info & 0xff_ffff) as usize);
            types.push(Type {
                name: word(&bytes, at)?,
                kind,
                count,
                entries: at + 12,
                inner: word(&bytes, at + 8)?,
            });
            at += 12
                + match kind {
                    1 | 14 | 17 => 4,
                    3 => 12,
                    STRUCT | UNION | 15 | 19 => 12 * count,
                    ENUM | 13 => 8 * count,
                    2 | 7..=12 | 16 | 18 => 0,
                    // The size of a newer kind is unknown. The types before it are still good.
                    _ => break,
                };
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
        self.named(STRUCT, structure).find_map(|(id, _)| {
            let step = |(total, id): (u32, u32), field| {
                self.member(id, field, MAX_DEPTH)
                    .map(|(offset, id)| (total.saturating_add(offset), id))
            };
            fields
                .split('.')
                .try_fold((0, id), step)
                .map(|(offset, _)| offset)
        })
    }

    /// The offset and type of a member, also inside nameless structures and unions.
    fn member(&self, id: u32, name: &str, depth: usize) -> Option<(u32, u32)> {
        let (found, depth) = (
            self.types.get((id as usize).checked_sub(1)?)?,
            depth.checked_sub(1)?,
        );
        if WRAPPERS.contains(&found.kind) {
            return self.member(found.inner, name, depth);
        }
        let count = if matches!(found.kind, STRUCT | UNION) {
            found.count
        } else {
            0
        };
        (0..count).find_map(|index| {
            let part = |number: usize| word(&self.bytes, found.entries + 12 * index + 4 * number);
            let (label, inner, offset) =
                (self.text(part(0)?), part(1)?, (part(2)? & 0xff_ffff) / 8);
            match label {
                [] => self
                    .member(inner, name, depth)
                    .map(|(within, id)| (offset + within, id)),
                _ => (label == name.as_bytes()).then_some((offset, inner)),
            }
        })
    }

    /// The names of an enumeration, by value.
    pub fn enumeration(&self, name: &str) -> HashMap<u32, String> {
        let entry = |at: usize| {
            Some((
                word(&self.bytes, at + 4)?,
                String::from_utf8_lossy(self.text(word(&self.bytes, at)?)).into_owned(),
            ))
        };
        let found = self
            .named(ENUM, name)
            .map(|(_, found)| found)
            .max_by_key(|found| found.count);
        found
            .into_iter()
            .flat_map(|found| (0..found.count).map_while(|index| entry(found.entries + 8 * index)))
            .collect()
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
