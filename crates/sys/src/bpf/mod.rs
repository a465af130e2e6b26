//! Loading our BPF objects, whose sources are in `bpf/`.
//!
//! aya's object parser does the relocation, but not its loader: that reads the kernel's whole BTF,
//! which would triple a client's memory, and falls back to an attachment that replaces other
//! programs and outlives a crash.

pub mod btf;

pub mod syscall;

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use aya_obj::generated::BPF_F_RDONLY_PROG;

use syscall::{Kind, Map};

/// The ELF parser needs its input aligned.
#[repr(align(8))]
pub struct Aligned<T: ?Sized>(pub T);

/// An object whose maps exist, and whose programs are ready to load.
pub struct Object {
    parsed: aya_obj::Object,
    pub maps: HashMap<String, Map>,
}

impl Object {
    /// `settings` become the object's constants, and `sizes` overrides the number of entries of
    /// some maps.
    pub fn open(elf: &Aligned<[u8]>, settings: &[u8], sizes: &[(&str, u32)]) -> io::Result<Self> {
        let mut parsed = aya_obj::Object::parse(&elf.0).map_err(io::Error::other)?;
        let definitions = std::mem::take(&mut parsed.maps);
        let mut maps = HashMap::new();
        for (name, definition) in &definitions {
            let size = sizes.iter().find(|(sized, _)| sized == name);
            let entries = size.map_or(definition.max_entries(), |(_, entries)| *entries);
            // Besides the settings, the compiler may put constants of its own in sections like
            // `.rodata.cst16`.
            let is_constant = name.starts_with(".rodata");
            let flags = if is_constant {
                BPF_F_RDONLY_PROG
            } else {
                definition.map_flags()
            };
            let map = Map::create(definition, entries, flags)?;
            if is_constant {
                let contents = if name == ".rodata" {
                    settings
                } else {
                    definition.data()
                };
                map.set(&[0; 4], contents)?;
                map.freeze()?;
            }
            maps.insert(name.clone(), map);
        }
        let text_sections: HashSet<usize> = parsed
            .functions
            .keys()
            .map(|(section, _)| *section)
            .collect();
        let placed = definitions
            .iter()
            .map(|(name, definition)| (name.as_str(), maps[name].fd.as_raw_fd(), definition));
        parsed
            .relocate_maps(placed, &text_sections)
            .map_err(io::Error::other)?;
        Ok(Self { parsed, maps })
    }

    pub fn load(&self, name: &str, kind: Kind) -> io::Result<OwnedFd> {
        let program = self
            .parsed
            .programs
            .get(name)
            .ok_or(io::ErrorKind::NotFound)?;
        syscall::load(
            kind,
            &self.parsed.functions[&program.function_key()].instructions,
            &self.parsed.license,
        )
    }
}
