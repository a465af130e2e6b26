//! The names of a process's own functions, also inside a container.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{Input, Symbolizer};

/// Memory that holds code.
#[derive(Debug, PartialEq, Eq)]
struct Region {
    addresses: Range<u64>,
    file_offset: u64,
    /// It is empty for code that was made at run time.
    path: String,
}

/// A line of /proc/PID/maps, if that memory may be run.
fn parse_region(line: &str) -> Option<Region> {
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let is_code = fields.next()?.contains('x');
    let region = Region {
        addresses: hex(start)?..hex(end)?,
        file_offset: hex(fields.next()?)?,
        path: fields.nth(2).unwrap_or_default().trim_start().into(),
    };
    is_code.then_some(region)
}

fn regions(pid: u32) -> Vec<Region> {
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let maps = shortwire_sys::text::from_bytes(&maps);
    maps.lines().filter_map(parse_region).collect()
}

/// It keeps what it has read of each process and file, so it is not for keeping long.
pub struct UserSymbols {
    symbolizer: Symbolizer,
    regions: HashMap<u32, Vec<Region>>,
}

impl UserSymbols {
    pub fn new() -> Self {
        Self {
            symbolizer: Symbolizer::new(),
            regions: HashMap::new(),
        }
    }

    /// The function, or in brackets the file if that has no symbol there.
    fn name(&self, pid: u32, region: &Region, address: u64) -> String {
        let Some((_, file)) = region.path.rsplit_once('/') else {
            let is_named = region.path.starts_with('[');
            return if is_named {
                &region.path
            } else {
                "[generated code]"
            }
            .into();
        };
        // This is the very file that it runs, also after a chroot or an upgrade.
        let Range { start, end } = region.addresses;
        let path = format!("/proc/{pid}/map_files/{start:x}-{end:x}");
        let is_plain = fs::metadata(&path).is_ok_and(|found| found.is_file());
        let offset = region
            .file_offset
            .saturating_add(address - region.addresses.start);
        let source = Source::Elf(Elf::new(path));
        let found = is_plain.then(|| {
            self.symbolizer
                .symbolize_single(&source, Input::FileOffset(offset))
        });
        match found.and_then(|found| found.ok()?.into_sym()) {
            Some(symbol) => symbol.name.into_owned(),
            None => format!("[{file}]"),
        }
    }

    /// Names a stack, innermost first. Without frame pointers the kernel takes other values for
    /// return addresses, so it ends at the first that is not in code.
    pub fn names(&mut self, pid: u32, stack: &[u64]) -> Vec<String> {
        self.regions.entry(pid).or_insert_with(|| regions(pid));
        let mut names = Vec::new();
        for (depth, &address) in stack.iter().enumerate() {
            // A return address may lie just past the end of its function.
            let inside = address.saturating_sub((depth > 0).into());
            let mut regions = self.regions[&pid].iter();
            let Some(region) = regions.find(|region| region.addresses.contains(&inside)) else {
                break;
            };
            names.push(self.name(pid, region, inside));
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_function_of_this_program_is_named_and_a_stray_value_ends_the_stack() {
        if !shortwire_sys::capability::is_root() {
            return shortwire_testbed::skip("reading a process's files needs root");
        }
        let address = parse_region as *const () as u64;
        let names = UserSymbols::new().names(std::process::id(), &[address, 7, address]);
        assert_eq!(names, ["shortwire_trace::user_symbols::parse_region"]);
    }

    #[test]
    fn only_code_counts_and_a_path_may_have_spaces() {
        assert_eq!(parse_region("1000-2000 rw-p 00000000 00:00 0 "), None);
        let region = parse_region("1000-2000 r-xp 0000a000 fe:01 42     /opt/a b/c").unwrap();
        assert_eq!(
            (region.file_offset, region.path.as_str()),
            (0xa000, "/opt/a b/c")
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_line_gives_a_path_that_it_holds(line in "[0-9a-f]{0,17}-[0-9a-f]{0,17}( [0-9rx/ ]{0,6}){0,7}") {
            if let Some(region) = parse_region(&line) {
                prop_assert!(line.ends_with(&region.path));
            }
        }
    }
}
