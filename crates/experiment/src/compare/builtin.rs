//! The experiments that come with the program.

use shortwire_base::Result;
use shortwire_model::Listed;

use super::experiment::Experiment;
use super::file;

/// Pairs each name with the text of its file.
macro_rules! experiments {
    ($($name:literal),+) => {
        [$(($name, include_str!(concat!("../../builtin/", $name, ".toml")))),+]
    };
}

const ALL: [(&str, &str); 8] = experiments!(
    "latency-ladder",
    "throughput-ladder",
    "message-size",
    "coalescing",
    "head-of-queue",
    "core-affinity",
    "tcp-low-latency",
    "send-cost"
);

/// Errors call a built-in experiment by its name, since it has no path.
pub fn parse(name: &str, toml: &str) -> Result<Experiment> {
    file::parse(toml, name, name)
}

pub fn list() -> Vec<Listed> {
    let mut list = Vec::new();
    for (name, toml) in ALL {
        let experiment = parse(name, toml).unwrap_or_default();
        list.push(Listed {
            name: name.into(),
            description: experiment.description.unwrap_or_default(),
            toml: toml.into(),
        });
    }
    list
}

pub fn find(name: &str) -> Option<Listed> {
    let name = name.trim().to_lowercase().replace('_', "-");
    list().into_iter().find(|listed| listed.name == name)
}
