//! The hidden `shortwire write-manuals`, which a package's build calls.

use std::path::Path;
use std::{fs, io};

use clap_complete::Shell;
use shortwire_measure::{Context, Result};

use crate::Status;
use crate::args::definition;

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "shortwire"),
    (Shell::Zsh, "zsh/vendor-completions", "_shortwire"),
    (Shell::Fish, "fish/vendor_completions.d", "shortwire.fish"),
];

/// Writes the man pages and completions where they belong under `share`.
pub fn run(share: &Path) -> Result<Status> {
    let folder = |name: &str| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    let write = || -> io::Result<()> {
        clap_mangen::generate_to(definition(), folder("man/man1")?)?;
        COMPLETIONS.into_iter().try_for_each(|(shell, place, name)| {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut definition(), "shortwire", &mut script);
            fs::write(folder(place)?.join(name), script)
        })
    };
    write().doing(format_args!("write into {share:?}")).map(|()| Status::Done)
}
