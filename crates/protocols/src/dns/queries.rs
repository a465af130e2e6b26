//! Query files as dnsperf and kxdpgun take them: on each line a name, then its type and a flag for
//! EDNS, if any.

use std::io::BufRead;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shortwire_model::workload::Capture;

use super::{Timing, types};

/// Far more than a name of 255 escaped bytes and a comment need.
const MAX_LINE: u64 = 16_384;
const MAX_FILE: u64 = 2 << 30;
pub(super) const MAX_LABEL: usize = 63;
pub(super) const MAX_NAME: usize = 255;
const CLASS_IN: u16 = 1;

const TYPE_A: u16 = 1;

/// What a line's third column adds to its query.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extension {
    None,
    Edns,
    Dnssec,
}

/// Ends a query from a capture, where one from a file has its [`Extension`].
const CAPTURED: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Query<'a> {
    pub question: &'a [u8],
    pub rest: Rest<'a>,
}

/// What a query has besides its question.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rest<'a> {
    Typed(Extension),
    /// Its own flags, and its OPT record or nothing.
    Captured {
        flags: [u8; 2],
        edns: &'a [u8],
    },
}

/// The questions of a file, in wire format and end to end. Each is followed by one byte for its
/// [`Extension`], or else by its OPT record, its flags, the question's length and [`CAPTURED`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Queries {
    #[serde(with = "base64_text")]
    bytes: Vec<u8>,
    /// Where each question starts, and where the last one ends.
    bounds: Vec<u32>,
    /// These two are set for a capture.
    pub capture: Option<Capture>,
    pub timing: Option<Arc<Timing>>,
}

/// As numbers, the bytes would take four times the room on their way to a generator.
mod base64_text {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<u8>, D::Error> {
        BASE64_STANDARD
            .decode(String::deserialize(from)?)
            .map_err(serde::de::Error::custom)
    }
}

/// What a line turned out to hold.
enum Line {
    Nothing,
    /// A name with no dot and no type.
    Word,
    Query,
}

impl Queries {
    pub const MAX_FILE_BYTES: u64 = MAX_FILE;

    pub(super) fn empty() -> Self {
        Self {
            bytes: Vec::new(),
            bounds: vec![0],
            capture: None,
            timing: None,
        }
    }

    fn end_query(&mut self, last_byte: u8) -> Result<(), String> {
        self.bytes.push(last_byte);
        let end = self
            .bytes
            .len()
            .try_into()
            .map_err(|_| "the queries take more than 4 GiB")?;
        self.bounds.push(end);
        Ok(())
    }

    pub(super) fn add_captured(
        &mut self,
        question: &[u8],
        flags: [u8; 2],
        edns: &[u8],
    ) -> Result<(), String> {
        self.bytes.extend(question);
        self.bytes.extend(edns);
        self.bytes.extend(flags);
        self.bytes.extend((question.len() as u16).to_be_bytes());
        self.end_query(CAPTURED)
    }

    /// `reader` gives UTF-8.
    pub fn parse(reader: impl BufRead) -> Result<Self, String> {
        let mut reader = reader.take(MAX_FILE + 1);
        let mut queries = Self::empty();
        let mut line = Vec::new();
        let mut size = 0;
        // A first line of one word without a dot may be a heading, or else a top-level domain in a
        // list of them.
        let mut possible_heading = None;
        for number in 1.. {
            line.clear();
            let len = read_line(&mut reader, &mut line).map_err(|cause| cause.to_string())? as u64;
            size += len;
            match len {
                0 => break,
                MAX_LINE.. => {
                    return Err(format!(
                        "line {number} is longer than {MAX_LINE} bytes, so this is no query file"
                    ));
                }
                _ if size > MAX_FILE => return Err("the file is larger than 2 GiB".into()),
                _ => {}
            }
            let is_first = queries.bytes.is_empty();
            let added = queries
                .add(&line)
                .map_err(|cause| format!("line {number}: {cause}"))?;
            match (added, &possible_heading) {
                (Line::Word, _) if is_first => {
                    possible_heading = Some((number, quote(line.trim_ascii())))
                }
                (Line::Query, Some((number, word))) => {
                    return Err(format!(
                        "line {number}: {word} may be a heading. If so, remove it or put ; before \
                         it. If it is a name, end it with a dot"
                    ));
                }
                _ => {}
            }
        }
        if queries.bytes.is_empty() {
            return Err(
                "it holds no queries. Write one on each line, as in `www.example.com A`".into(),
            );
        }
        Ok(queries)
    }

    fn add(&mut self, line: &[u8]) -> Result<Line, String> {
        let line = if line.is_ascii() {
            line
        } else {
            // Joined files have byte order marks in the middle, and pasted text has no-break
            // spaces.
            &String::from_utf8_lossy(line)
                .replace(['\u{feff}', '\u{a0}'], " ")
                .into_bytes()
        };
        let line = line.trim_ascii_start();
        let is_comment = |byte: &u8| matches!(byte, b';' | b'#');
        if line.first().is_none_or(is_comment) {
            return Ok(Line::Nothing);
        }
        let name_end = line.iter().position(u8::is_ascii_whitespace);
        let (name, rest) = line.split_at(name_end.unwrap_or(line.len()));
        let rest = &rest[..rest.iter().position(is_comment).unwrap_or(rest.len())];
        let mut fields = rest
            .split(u8::is_ascii_whitespace)
            .filter(|field| !field.is_empty() && !field.eq_ignore_ascii_case(b"IN"));

        let kind = fields.next();
        let code = match kind {
            Some(kind) => types::code(kind).ok_or_else(|| {
                format!(
                    "{} is not a record type. Write one such as A, AAAA, MX or TYPE65",
                    quote(kind)
                )
            })?,
            // A row of a spreadsheet would otherwise pass for one long name.
            None if name.iter().any(|byte| b",;|".contains(byte)) => {
                return Err(format!(
                    "{} has columns. Put a space between a name and its type, as in \
                     `www.example.com A`",
                    quote(name)
                ));
            }
            None => TYPE_A,
        };
        let mut extension = Extension::None;
        for field in fields {
            extension = match (field, extension) {
                (b"E" | b"e", Extension::None) => Extension::Edns,
                (b"D" | b"d", Extension::None) => Extension::Dnssec,
                _ => {
                    return Err(format!(
                        "{} follows the type, where only E (for EDNS) or D (for DNSSEC) can. \
                         Start a comment with ;",
                        quote(field)
                    ));
                }
            };
        }

        encode_name(name, &mut self.bytes)
            .map_err(|cause| format!("the name {} {cause}", quote(name)))?;
        self.bytes.extend(code.to_be_bytes());
        self.bytes.extend(CLASS_IN.to_be_bytes());
        self.end_query(extension as u8)?;
        Ok(if kind.is_none() && !name.contains(&b'.') {
            Line::Word
        } else {
            Line::Query
        })
    }

    pub fn count(&self) -> u64 {
        self.bounds.len() as u64 - 1
    }

    /// The question for the `ordinal`th request: the file in order, repeated.
    #[inline]
    pub(super) fn query(&self, ordinal: u64) -> Query<'_> {
        let index = (ordinal % self.count()) as usize;
        let stored = &self.bytes[self.bounds[index] as usize..self.bounds[index + 1] as usize];
        let (question, rest) = match *stored {
            [ref parts @ .., first_flags, last_flags, high, low, CAPTURED] => {
                let (question, edns) = parts.split_at(u16::from_be_bytes([high, low]).into());
                (
                    question,
                    Rest::Captured {
                        flags: [first_flags, last_flags],
                        edns,
                    },
                )
            }
            [ref question @ .., 0] => (question, Rest::Typed(Extension::None)),
            [ref question @ .., 1] => (question, Rest::Typed(Extension::Edns)),
            _ => (&stored[..stored.len() - 1], Rest::Typed(Extension::Dnssec)),
        };
        Query { question, rest }
    }
}

/// Reads up to and including an LF, a CRLF or a lone CR, but gives up past [`MAX_LINE`].
fn read_line(reader: &mut impl BufRead, line: &mut Vec<u8>) -> std::io::Result<usize> {
    while (line.len() as u64) < MAX_LINE {
        let buffer = reader.fill_buf()?;
        let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
        let taken = end.map_or(buffer.len(), |end| end + 1);
        line.extend_from_slice(&buffer[..taken]);
        reader.consume(taken);
        if line.ends_with(b"\r") && reader.fill_buf()?.starts_with(b"\n") {
            reader.consume(1);
        }
        if end.is_some() || taken == 0 {
            break;
        }
    }
    Ok(line.len())
}

/// Shows text from the file, shortened and with its control characters escaped.
fn quote(text: &[u8]) -> String {
    let start: String = String::from_utf8_lossy(text).chars().take(70).collect();
    format!("{start:?}")
}

/// Appends a name in wire format. It takes the `\.` and `\DDD` escapes of RFC 1035, section 5.1.
fn encode_name(text: &[u8], out: &mut Vec<u8>) -> Result<(), &'static str> {
    let start = out.len();
    let mut label_at = start;
    out.push(0);
    let mut rest = if text == b"." { &[] } else { text };
    while !rest.is_empty() {
        let (byte, used) = match *rest {
            [b'.', ..] if out[label_at] == 0 => return Err("has an empty label"),
            [b'.', ..] => {
                label_at = out.len();
                rest = &rest[1..];
                out.push(0);
                continue;
            }
            [b'\\', b'0'..=b'9', ..] => {
                let value = rest
                    .get(1..4)
                    .and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
                (
                    value.ok_or("has a bad escape: write \\ and three digits, up to 255")?,
                    4,
                )
            }
            [b'\\', escaped @ ..0x80, ..] => (escaped, 2),
            [b'"', ..] => return Err("is in quotes: remove them"),
            [byte @ b'!'..=b'~', ..] if byte != b'\\' => (byte, 1),
            _ => {
                return Err(
                    "has a character that DNS can't carry as typed: use its xn-- form, or a \\DDD \
                     escape",
                );
            }
        };
        if usize::from(out[label_at]) == MAX_LABEL {
            return Err("has a label of more than 63 bytes");
        }
        out[label_at] += 1;
        out.push(byte);
        rest = &rest[used..];
    }
    if out[label_at] != 0 {
        out.push(0);
    }
    if out.len() - start > MAX_NAME {
        Err("is longer than 255 bytes")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use proptest::prelude::*;

    use super::*;

    fn parse(text: impl AsRef<[u8]>) -> Result<Queries, String> {
        Queries::parse(BufReader::with_capacity(7, text.as_ref()))
    }

    #[test]
    fn files_as_people_save_them_read_like_a_clean_one() {
        let clean = parse("a.test A\nb.test MX\n").unwrap();
        assert_eq!(clean.query(3).question, b"\x01b\x04test\0\0\x0f\0\x01");
        for text in [
            "\u{feff}a.test A\r\nb.test MX\r\n".as_bytes(),
            b"; caf\xe9\n\n  a.test.\ta  # first\n# b\nb.test mx; second one",
            b"a.test IN A\rb.test type15\r",
            b"a.test ; with no type\nb.test MX",
            "a.test\u{a0}A\n\u{feff}b.test MX".as_bytes(),
        ] {
            assert_eq!(
                parse(text).as_ref(),
                Ok(&clean),
                "{:?}",
                String::from_utf8_lossy(text)
            );
        }
    }

    #[test]
    fn escapes_are_decimal_and_the_root_is_a_dot() {
        assert_eq!(
            parse("a\\.b\\065.c A").unwrap().query(0).question,
            b"\x04a.bA\x01c\0\0\x01\0\x01"
        );
        assert_eq!(parse(". NS").unwrap().query(0).question, b"\0\0\x02\0\x01");
    }

    #[test]
    fn a_bad_line_is_named_by_its_number() {
        let long_name = format!("{} A", vec!["a".repeat(63); 4].join("."));
        for (line, cause) in [
            ("b.test,MX", "has columns"),
            ("b.test A E D", "\"D\" follows the type"),
            ("b.test AAA", "\"AAA\" is not a record type"),
            ("b.test A 7", "\"7\" follows the type"),
            ("b..test A", "empty label"),
            ("b\\256.test A", "bad escape"),
            ("bücher.test A", "xn--"),
            ("b\u{1b}[2J A", "\\u{1b}"),
            (&format!("{} A", "b".repeat(64)), "more than 63"),
            (&long_name, "longer than 255"),
        ] {
            let error = parse(format!("a.test A\r\n\r\n{line}\r\n")).unwrap_err();
            assert!(
                error.starts_with("line 3: ") && error.contains(cause),
                "{error}"
            );
        }
        assert!(
            parse("Names\na.test")
                .unwrap_err()
                .starts_with("line 1: \"Names\" may be a heading")
        );
        assert_eq!(parse("com\nnet\n"), parse("com. A\nnet. A"));
        assert!(parse("; nothing\n").unwrap_err().contains("no queries"));
        assert!(
            Queries::parse(BufReader::new(std::io::repeat(0)))
                .unwrap_err()
                .contains("line 1 is longer")
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_parses_is_a_well_formed_question(
            name in "[a-c.\\\\0-9;# \r\n]{0,20}",
            junk in any::<Vec<u8>>(),
        ) {
            for queries in [parse(format!("{name} A")), parse(junk)].into_iter().flatten() {
                let mut rest = queries.query(0).question;
                while rest[0] != 0 {
                    rest = &rest[1 + usize::from(rest[0])..];
                }
                prop_assert_eq!(rest.len(), 5);
            }
        }
    }
}
