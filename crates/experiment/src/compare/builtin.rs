//! The experiments that come with the program.

use shortwire_model::Listed;

macro_rules! experiments {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../../builtin/", $name, ".toml")))),+] };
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

pub fn list() -> Vec<Listed> {
    let listed = |(name, toml): (&str, &str)| Listed {
        name: name.into(),
        description: super::file::parse(toml, name, name)
            .ok()
            .and_then(|experiment| experiment.description)
            .unwrap_or_default(),
        toml: toml.into(),
    };
    ALL.map(listed).into()
}

pub fn find(name: &str) -> Option<Listed> {
    let name = name.trim().to_lowercase().replace('_', "-");
    list().into_iter().find(|listed| listed.name == name)
}
