//! A plan as a systemd unit that runs `tune apply`.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use shortwire_base::Result;
use shortwire_model::Document;
use shortwire_model::tune::{Change, Plan};

use crate::tune::prepare::checked_changes;

/// As `systemd-escape` writes a part of a unit's name.
fn unit_name(text: &str) -> String {
    let mut name = String::new();
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric() || b"_.:".contains(&byte) {
            name.push(char::from(byte));
        } else {
            name += &format!("\\x{byte:02x}");
        }
    }
    name
}

/// A path as one quoted argument of `ExecStart`.
fn argument(path: &Path) -> String {
    let escape = |&byte: &u8| match byte {
        b'%' => "%%".into(),
        b'$' => "$$".into(),
        b'"' | b'\\' | ..b' ' | 0x7f.. => format!("\\x{byte:02x}"),
        _ => char::from(byte).to_string(),
    };
    let bytes = path.as_os_str().as_encoded_bytes();
    let escaped: String = bytes.iter().map(escape).collect();
    format!("\"{escaped}\"")
}

/// The lines that make systemd feed the plan to the command.
fn as_input(plan: &Plan) -> String {
    const BYTES_PER_LINE: usize = 57;
    let bare = |change: &Change| Change {
        optional: change.optional,
        ..Change::new(change.key.clone(), change.value.clone())
    };
    let changes = plan.changes.iter().map(bare);
    let bare = Plan {
        changes: changes.collect(),
        skipped: Vec::new(),
        notes: Vec::new(),
        proof: None,
        ..plan.clone()
    };
    let json =
        serde_json::to_vec(&Document::Plan(Box::new(bare))).expect("a plan has only text for keys");
    let mut lines = String::from("# The plan, in base64.\n");
    for part in json.chunks(BYTES_PER_LINE) {
        lines += &format!("StandardInputData={}\n", BASE64_STANDARD.encode(part));
    }
    lines
}

/// It applies the plan with `program` whenever the interface appears. Without a `file`, the unit
/// holds the plan.
pub fn systemd_unit(
    plan: &Plan,
    file: Option<&Path>,
    program: &Path,
    state_dir: &Path,
) -> Result<String> {
    checked_changes(plan)?;
    let device = plan
        .interface
        .as_ref()
        .map(|name| format!("sys-subsystem-net-devices-{}.device", unit_name(name)));
    let binding = match &device {
        Some(device) => format!("BindsTo={device}\nAfter={device}\n"),
        None => String::new(),
    };
    let (source, input) = match file {
        Some(file) => (argument(file), String::new()),
        None => ("-".into(), as_input(plan)),
    };
    let program = argument(program);
    let state_dir = argument(state_dir);
    let wanted_by = device.as_deref().unwrap_or("multi-user.target");
    Ok(format!(
        "[Unit]\n\
         Description=Network settings from a shortwire plan\n\
         {binding}\
         # Many drivers have their IRQs only once the link is up.\n\
         Wants=network-online.target\n\
         After=network-online.target irqbalance.service\n\
         \n\
         [Service]\n\
         Type=oneshot\n\
         RemainAfterExit=yes\n\
         ExecStart={program} tune apply --yes --state-dir {state_dir} {source}\n\
         {input}\n\
         [Install]\n\
         WantedBy={wanted_by}\n"
    ))
}
