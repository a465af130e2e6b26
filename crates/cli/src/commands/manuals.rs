//! The hidden `shortwire write-manuals`, which a package's build calls.

use std::path::Path;
use std::{fs, io};

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use shortwire_base::{Context, Result};

use crate::Status;
use crate::args::definition;

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "shortwire"),
    (Shell::Zsh, "zsh/vendor-completions", "_shortwire"),
    (Shell::Fish, "fish/vendor_completions.d", "shortwire.fish"),
];

fn write_pages(command: &Command, folder: &Path) -> io::Result<()> {
    let man = Man::new(command.clone()).source(concat!("shortwire ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render(&mut page)?;
    // That section is the text after the help, whose columns must not be refilled.
    let page = String::from_utf8_lossy(&page)
        .replace(".SH EXTRA\nExamples:\n", ".SH EXAMPLES\n.nf\n")
        .replace(".SH EXTRA", ".SH NOTES");
    fs::write(folder.join(man.get_filename()), page)?;
    for subcommand in command.get_subcommands() {
        if !subcommand.is_hide_set() {
            write_pages(subcommand, folder)?;
        }
    }
    Ok(())
}

/// Writes the man pages and completions where they belong under `share`.
pub fn run(share: &Path) -> Result<Status> {
    let folder = |name: &str| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    let write = || -> io::Result<()> {
        let mut command = definition().disable_help_subcommand(true);
        command.build();
        write_pages(&command, &folder("man/man1")?)?;
        for (shell, place, name) in COMPLETIONS {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut definition(), "shortwire", &mut script);
            fs::write(folder(place)?.join(name), script)?;
        }
        Ok(())
    };
    write().doing(format_args!("write into {share:?}"))?;
    Ok(Status::Done)
}
