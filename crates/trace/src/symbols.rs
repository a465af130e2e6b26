//! The names of kernel functions, from /proc/kallsyms.

use std::fs;
use std::io::{BufRead, BufReader};

/// Code far past the last symbol before it has no name of its own, as a BPF program may not.
const LONGEST_FUNCTION: u64 = 1 << 17;

#[derive(Default)]
pub struct Symbols(Vec<(u64, Box<str>)>);

/// The address and the name in a line of /proc/kallsyms, if it is a function's.
fn parse_function(line: &str) -> Option<(u64, Box<str>)> {
    let mut words = line.split_whitespace();
    let address = u64::from_str_radix(words.next()?, 16).ok()?;
    let is_code = matches!(words.next()?, "t" | "T" | "w" | "W");
    if address == 0 || !is_code {
        return None;
    }
    // Compilers add suffixes such as `.isra.0` and `.cold`.
    let name = words.next()?.split('.').find(|part| !part.is_empty())?;
    Some((address, name.into()))
}

impl Symbols {
    /// It is empty where the kernel hides its addresses from us.
    pub fn of_kernel() -> Self {
        Self::parse(&String::from_utf8_lossy(
            &fs::read("/proc/kallsyms").unwrap_or_default(),
        ))
    }

    /// Only those that hold `addresses`, without the megabytes that all of them take.
    pub fn around(addresses: &[u64]) -> Self {
        let Ok(file) = fs::File::open("/proc/kallsyms") else {
            return Self::default();
        };
        let mut nearest: Vec<(u64, Box<str>)> = vec![Default::default(); addresses.len()];
        let lines = BufReader::new(file).lines().map_while(Result::ok);
        for function in lines.filter_map(|line| parse_function(&line)) {
            for (&address, nearest) in addresses.iter().zip(&mut nearest) {
                if (nearest.0..=address).contains(&function.0) {
                    nearest.clone_from(&function);
                }
            }
        }
        nearest.retain(|(start, _)| *start != 0);
        nearest.sort();
        Self(nearest)
    }

    fn parse(text: &str) -> Self {
        let mut symbols: Vec<_> = text.lines().filter_map(parse_function).collect();
        symbols.sort_by_key(|(address, _)| *address);
        Self(symbols)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn name(&self, address: u64) -> Option<&str> {
        let after = self.0.partition_point(|(start, _)| *start <= address);
        let (start, name) = self.0[..after].last()?;
        (address - start < LONGEST_FUNCTION).then_some(name)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_address_belongs_to_the_function_before_it() {
        let symbols = Symbols::parse(
            "2000 t nft_do_chain.cold\t[nf_tables]\n1000 T udp_rcv\n1800 D data\n0 T hidden\n",
        );
        assert_eq!(
            [0xfff, 0x1000, 0x1900, 0x2001, 0x90_0000].map(|address| symbols.name(address)),
            [
                None,
                Some("udp_rcv"),
                Some("udp_rcv"),
                Some("nft_do_chain"),
                None
            ]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_gives_names_that_it_holds(
            text in "([0-9a-f]{0,17} [tTd] [a-z.]{0,5}[ \t\n]?\n?){0,9}",
            address: u64,
        ) {
            if let Some(name) = Symbols::parse(&text).name(address % 4096) {
                prop_assert!(!name.is_empty() && text.contains(name));
            }
        }
    }
}
