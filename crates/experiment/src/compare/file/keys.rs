//! Brings keys as people type them into the one spelling that serde reads.

use shortwire_base::Result;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::source::Source;

const TOP: [&str; 11] = [
    "version",
    "name",
    "description",
    "rounds",
    "metric",
    "better",
    "margin",
    "ladder",
    "optional",
    "lab_rate",
    "variant",
];
const OF_VARIANT: [&str; 2] = ["name", "versus"];
const OF_RECIPE: [&str; 8] = [
    "client",
    "command",
    "server",
    "settings",
    "client_settings",
    "setup",
    "ready",
    "teardown",
];

/// A setting's name may have dots and no quotes, of which TOML makes nested tables.
fn flatten<'a>(nested: DeTable<'a>, prefix: &str, flat: &mut DeTable<'a>) {
    for (key, value) in nested {
        let name = format!("{prefix}{}", key.get_ref());
        let span = value.span();
        match value.into_inner() {
            DeValue::Table(inner) => flatten(inner, &format!("{name}."), flat),
            leaf => {
                let key = Spanned::new(key.span(), name.into());
                flat.insert(key, Spanned::new(span, leaf));
            }
        }
    }
}

fn tidy_table(source: &Source<'_>, table: &mut DeTable<'_>, own_keys: &[&str]) -> Result<()> {
    for (written, mut value) in std::mem::take(table) {
        let blame = |problem: &str| source.blame(written.span(), written.get_ref(), problem);
        let key = written.get_ref().trim().to_lowercase().replace('-', "_");
        if !own_keys.contains(&&*key) && !OF_RECIPE.contains(&&*key) {
            if TOP.contains(&&*key) {
                return Err(blame("it belongs at the top, before the first [[variant]]"));
            }
            let known = [own_keys, &OF_RECIPE].concat().join(", ");
            return Err(blame(&format!(
                "there is no such key here. The keys are {known}"
            )));
        }
        match (key.as_str(), value.get_mut()) {
            ("settings" | "client_settings", DeValue::Table(settings)) => {
                flatten(std::mem::take(settings), "", settings)
            }
            ("settings" | "client_settings", _) => {
                return Err(blame("write a table, such as { gro = \"off\" }"));
            }
            ("variant", DeValue::Array(variants)) => {
                for variant in variants.iter_mut() {
                    let span = variant.span();
                    let DeValue::Table(variant) = variant.get_mut() else {
                        return Err(source.blame(
                            span,
                            "name",
                            "start each variant with [[variant]]",
                        ));
                    };
                    tidy_table(source, variant, &OF_VARIANT)?;
                }
            }
            ("variant", _) => {
                return Err(blame(
                    "start each variant with [[variant]], in two pairs of brackets",
                ));
            }
            _ => {}
        }
        if table
            .insert(Spanned::new(written.span(), key.into()), value)
            .is_some()
        {
            return Err(blame("it is there twice, in different spellings. Keep one"));
        }
    }
    Ok(())
}

/// Also refuses a key that is unknown or in the wrong place.
pub fn tidy(source: &Source<'_>, file: &mut DeTable<'_>) -> Result<()> {
    tidy_table(source, file, &TOP)
}
