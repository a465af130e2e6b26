//! The order of the sections of `--help`, which is the same for every command.

use clap::{Command, CommandFactory, Id};

use super::Cli;

/// These follow a command's own options, the commonest first.
const HEADINGS: [&str; 8] = [
    "Requests",
    "TLS",
    "Judging",
    "Network and CPU",
    "Another host",
    "Output",
    "Surroundings",
    "Optimisations",
];

fn in_order(command: Command) -> Command {
    let under = |heading| {
        command
            .get_arguments()
            .filter(move |arg| arg.get_help_heading() == Some(heading))
            .map(|arg| arg.get_id().clone())
    };
    let ids: Vec<Id> = HEADINGS.into_iter().flat_map(under).collect();
    // clap prints headings as it meets them, and `mut_arg` moves an argument to the end.
    ids.into_iter()
        .fold(command, |command, id| command.mut_arg(id, |arg| arg))
        .mut_subcommands(in_order)
}

/// `explain` shares the flags of `ping`, but refuses these two.
fn hide_sweeps_of_explain(command: Command) -> Command {
    if command.get_name() != "explain" {
        return command;
    }
    command
        .mut_arg("sizes", |arg| arg.hide(true))
        .mut_arg("netpipe", |arg| arg.hide(true))
}

pub fn definition() -> Command {
    in_order(Cli::command().mut_subcommands(hide_sweeps_of_explain))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leaves(command: &Command) -> Vec<&Command> {
        let visible = command
            .get_subcommands()
            .filter(|command| !command.is_hide_set());
        visible
            .flat_map(|command| {
                if command.has_subcommands() {
                    leaves(command)
                } else {
                    vec![command]
                }
            })
            .collect()
    }

    #[test]
    fn the_definition_is_consistent() {
        definition().debug_assert();
    }

    #[test]
    fn every_flag_is_described_under_a_known_heading() {
        for arg in leaves(&definition())
            .into_iter()
            .flat_map(Command::get_arguments)
        {
            assert!(arg.get_help().is_some(), "{arg:?}");
            assert!(
                arg.get_help_heading()
                    .is_none_or(|heading| HEADINGS.contains(&heading)),
                "{arg:?}"
            );
        }
    }

    #[test]
    fn sections_come_in_one_order() {
        for name in ["serve", "ping", "load", "explain", "compare"] {
            let help = definition()
                .find_subcommand_mut(name)
                .unwrap()
                .render_help()
                .to_string();
            let places: Vec<usize> = HEADINGS
                .iter()
                .filter_map(|heading| help.find(&format!("\n{heading}:")))
                .collect();
            assert!(places.len() > 2 && places.is_sorted(), "{help}");
        }
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        for command in leaves(&definition()) {
            let text = command
                .get_after_help()
                .map(ToString::to_string)
                .unwrap_or_default();
            let examples: Vec<&str> = text
                .lines()
                .filter_map(|line| line.strip_prefix("  "))
                .collect();
            assert!(
                !examples.is_empty(),
                "{} has no example",
                command.get_name()
            );
            for example in examples {
                let line = example
                    .split("  ")
                    .next()
                    .unwrap()
                    .split(" > ")
                    .next()
                    .unwrap();
                let parsed = definition().try_get_matches_from(shlex::split(line).unwrap());
                assert!(parsed.is_ok(), "{line}: {parsed:?}");
            }
        }
    }
}
