//! The rules of `doctor`. Each is a pure function from a case to findings, or to the reason why it
//! couldn't look.

mod costs;
mod device;
#[cfg(test)]
pub mod fixture;
mod irqs;
mod losses;
mod platform;
mod queues;
#[cfg(test)]
mod scenarios;
mod sockets;
mod workers;

use serde_json::Number;
use shortwire_model::doctor::{Finding, Place, Severity};
use shortwire_model::snapshot::{Nic, Snapshot};

use crate::case::Case;

/// A CPU with this share in softirqs has no room left for them.
const SATURATED: f64 = 0.85;
/// Beyond this many findings of one rule, the rest would only bury the others.
const MOST_FINDINGS: usize = 16;

/// The error says what was missing.
type Checked = Result<(), String>;

pub struct Rule {
    pub id: &'static str,
    /// For the manual: what raises it, and the remedy in general.
    #[cfg_attr(not(test), expect(dead_code, reason = "a test writes the manual"))]
    pub when: &'static str,
    #[cfg_attr(not(test), expect(dead_code, reason = "a test writes the manual"))]
    pub remedy: &'static str,
    pub why: &'static str,
    pub cost: &'static str,
    /// Whether it also runs on the host around a container.
    pub applies_outside: bool,
    pub check: fn(&Case<'_>, &mut Report) -> Checked,
}

/// A cause comes before its symptoms, and the step to take first before later ones.
static SECTIONS: [(&str, &[&Rule]); 8] = [
    ("Interrupts", &[&irqs::STACKED, &irqs::WRONG_NODE]),
    (
        "Queues",
        &[
            &queues::NO_PORTS,
            &queues::IDLE,
            &queues::TOO_FEW,
            &queues::NO_XPS,
            &queues::HALF_RFS,
        ],
    ),
    ("Sockets", &[&sockets::SHARED, &sockets::UNSTEERED]),
    (
        "Workers",
        &[
            &workers::THROTTLED,
            &workers::WAITING,
            &workers::UNPINNED,
            &workers::PLACEMENT,
        ],
    ),
    ("Lost packets", &losses::RULES),
    (
        "The NIC",
        &[
            &device::STANDING_QUEUE,
            &device::PAUSE,
            &device::PCIE,
            &device::COALESCING,
            &device::GRO,
        ],
    ),
    (
        "CPUs",
        &[
            &platform::SOFTIRQ,
            &platform::HYPERVISOR,
            &platform::C_STATES,
        ],
    ),
    (
        "Costs for each packet",
        &[
            &costs::CONNTRACK,
            &costs::IDLE_HOOKS,
            &costs::SOURCE_VALIDATION,
            &costs::AUDIT,
            &costs::OBSOLETE,
        ],
    ),
];

pub fn all() -> impl Iterator<Item = &'static Rule> {
    by_section().map(|(_, rule)| rule)
}

pub fn by_section() -> impl Iterator<Item = (usize, &'static Rule)> {
    SECTIONS
        .iter()
        .enumerate()
        .flat_map(|(section, (_, rules))| rules.iter().map(move |&rule| (section, rule)))
}

/// The text of docs/findings.md.
#[cfg(test)]
fn manual() -> String {
    let mut text = "# Findings\n\nWhat [`doctor`](doctor.md) checks. This page is generated from \
                    the rules in `crates/host/src/rules`.\n"
        .to_owned();
    for (title, rules) in &SECTIONS {
        text += &format!("\n## {title}\n");
        for Rule {
            id,
            when,
            remedy,
            why,
            cost,
            ..
        } in rules.iter()
        {
            text += &format!(
                "\n### `{id}`\n\n- **When:** {when}\n- **Why it matters:** {why}\n- **Fix:** \
                 {remedy}\n- **What that costs:** {cost}\n"
            );
        }
    }
    text
}

#[derive(Default)]
pub struct Report {
    /// Each with the lost packets that it explains.
    pub findings: Vec<(Finding, u64)>,
    pub skipped: Vec<String>,
    /// For a rule about lost packets: where they count, and how many.
    pub lost: Option<(Place, u64)>,
    /// A place where it could not count them all.
    pub uncounted: Option<Place>,
    pub unexplained: Option<u64>,
}

/// A finding while its rule is still adding to it.
pub struct Draft<'a>(Option<&'a mut (Finding, u64)>);

impl Report {
    pub fn skip(&mut self, reason: String) {
        self.skipped.push(reason);
    }

    fn add_lost(&mut self, place: Place, count: u64) {
        self.lost = Some((
            place,
            self.lost.map_or(0, |(_, lost)| lost).saturating_add(count),
        ));
    }

    fn find(&mut self, severity: Severity, summary: String, fix: impl Into<String>) -> Draft<'_> {
        if self.findings.len() == MOST_FINDINGS {
            return Draft(None);
        }
        self.findings.push((
            Finding {
                severity,
                summary,
                fix: fix.into(),
                ..Finding::default()
            },
            0,
        ));
        Draft(self.findings.last_mut())
    }

    /// Runs `check` on each of `nics`. One that can't be checked doesn't stop the others.
    fn each<'a>(
        &mut self,
        nics: impl Iterator<Item = &'a Nic>,
        mut check: impl FnMut(&'a Nic, &mut Self) -> Checked,
    ) -> Checked {
        for nic in nics {
            if let Err(reason) = check(nic, self) {
                self.skip(reason);
            }
        }
        Ok(())
    }
}

impl Draft<'_> {
    fn about(mut self, subject: impl Into<String>) -> Self {
        if let Some((finding, _)) = &mut self.0 {
            finding.subject = Some(subject.into());
        }
        self
    }

    fn evidence(mut self, name: &str, number: Option<Number>) -> Self {
        if let Some(((finding, _), number)) = self.0.as_mut().zip(number) {
            finding.evidence.insert(name.into(), number);
        }
        self
    }

    fn count(self, name: &str, count: impl TryInto<u64>) -> Self {
        self.evidence(name, count.try_into().ok().map(Number::from))
    }

    /// The packets that it is about.
    fn packets(self, lost: u64) -> Self {
        self.count("packets", lost).explains(lost)
    }

    /// For the cause of other findings' losses, which is to come before them.
    fn explains(mut self, lost: u64) -> Self {
        if let Some((_, weight)) = &mut self.0 {
            *weight = lost;
        }
        self
    }

    fn value(self, name: &str, value: impl Into<Option<f64>>) -> Self {
        self.evidence(name, value.into().and_then(Number::from_f64))
    }
}

/// The value, or why it is missing: by the snapshot's own account of `what`, where it has one.
fn need<T>(value: Option<T>, snapshot: &Snapshot, what: &str) -> Result<T, String> {
    value.ok_or_else(|| {
        snapshot.why_absent(what).map_or_else(
            || format!("no {what} in the samples"),
            |reason| format!("no {what}: {reason}"),
        )
    })
}

fn need_of<T>(value: Option<T>, case: &Case<'_>, what: &str, nic: &Nic) -> Result<T, String> {
    need(value, case.now, &format!("{what} of {}", nic.name))
}

/// The first sample. Without it, a counter only tells history.
fn need_two<'a>(case: &Case<'a>) -> Result<&'a Snapshot, String> {
    case.before
        .ok_or_else(|| "it takes two samples to tell a problem from history".into())
}

/// The interfaces that are up, or may be.
fn interfaces<'a>(case: &Case<'a>) -> Result<impl Iterator<Item = &'a Nic> + use<'a>, String> {
    need(
        (!case.now.nics.is_empty())
            .then_some(case.now.nics.iter().filter(|nic| nic.is_up != Some(false))),
        case.now,
        "interfaces",
    )
}

/// The NICs among them. A saved tree may not say which are up, but those have IRQs.
fn hardware<'a>(case: &Case<'a>) -> Result<impl Iterator<Item = &'a Nic> + use<'a>, String> {
    let knows_irqs = !case.now.irqs.is_empty();
    Ok(interfaces(case)?.filter(move |nic| {
        nic.kind.is_none() && (nic.is_up.is_some() || !knows_irqs || !nic.queues.is_empty())
    }))
}

fn busy_hardware<'a>(case: &Case<'a>) -> Result<impl Iterator<Item = &'a Nic>, String> {
    Ok(hardware(case)?.filter(|nic| case.is_busy(case.nic_counter(nic, "rx_packets"))))
}

fn warning_if(is_harmful: bool) -> Severity {
    if is_harmful {
        Severity::Warning
    } else {
        Severity::Info
    }
}

fn critical_if(is_harmful: bool) -> Severity {
    if is_harmful {
        Severity::Critical
    } else {
        Severity::Info
    }
}

/// Text from the host, made safe to paste into a shell.
fn quoted(text: &str) -> String {
    shlex::try_quote(text).map_or_else(|_| "''".into(), Into::into)
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// `1 packet`, `1,200 packets`.
fn some(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!(
        "{} {noun}{}",
        shortwire_model::units::show_count(count),
        if count == 1 { "" } else { "s" }
    )
}

/// The first few of `items`, and how many more there are.
fn few(items: &[String], separator: &str) -> String {
    const SHOWN: usize = 4;
    let more = if items.len() > SHOWN {
        format!(" and {} more", items.len() - SHOWN)
    } else {
        String::new()
    };
    items[..items.len().min(SHOWN)].join(separator) + &more
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_is_up_to_date() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/findings.md");
        if std::env::var_os("SHORTWIRE_REGENERATE").is_some() {
            std::fs::write(path, super::manual()).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == super::manual(),
            "run this test with SHORTWIRE_REGENERATE=1"
        );
    }
}
