//! The rules of `doctor`. Each is a pure function from a `HostDelta` to findings, or to the reason
//! why it couldn't look.
//!
//! To add a rule, write a `pub static` `Rule` with its check function, and add it to `SECTIONS`.
//! `SHORTWIRE_REGENERATE=1 cargo test --lib` then writes it into docs/findings.md.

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
use shortwire_model::snapshot::{Chain, Nic, Snapshot};
use shortwire_model::units::show_count;

use crate::delta::HostDelta;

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
    pub check: fn(&HostDelta<'_>, &mut Report) -> Checked,
}

/// Every rule, under its heading in the manual. A cause comes before its symptoms, and the step to
/// take first before later ones.
static SECTIONS: &[(&str, &[&Rule])] = &[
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
    // In path order, after the faults that show as losses elsewhere.
    (
        "Lost packets",
        &[
            &losses::flows::STALE_NAT,
            &losses::flows::WRONG_ADDRESS,
            &losses::routing::NEIGHBOUR,
            &losses::nic::NIC,
            &losses::allowance::ALLOWANCE,
            &losses::devices::BACKLOG,
            &losses::routing::WRONG_MAC,
            &losses::routing::REASSEMBLY,
            &losses::routing::FORWARDING,
            &losses::firewall::FIREWALL,
            &losses::nfqueue::QUEUE,
            &losses::conntrack::FULL,
            &losses::conntrack::NAT,
            &losses::delivery::NO_LISTENER,
            &losses::delivery::RECEIVE_BUFFER,
            &losses::delivery::SEND_BUFFER,
            &losses::devices::QDISC,
            &losses::others::OTHER,
            &losses::others::UNEXPLAINED,
        ],
    ),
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
    for (title, rules) in SECTIONS {
        text += &format!("\n## {title}\n");
        for rule in *rules {
            let Rule {
                id,
                when,
                remedy,
                why,
                cost,
                ..
            } = rule;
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

/// A finding while its rule is still adding to it. It is `None`, and ignores additions, once the
/// rule has `MOST_FINDINGS`.
pub struct Draft<'a>(Option<&'a mut (Finding, u64)>);

impl Report {
    pub fn skip(&mut self, reason: String) {
        self.skipped.push(reason);
    }

    fn add_lost(&mut self, place: Place, count: u64) {
        let so_far = self.lost.map_or(0, |(_, lost)| lost);
        self.lost = Some((place, so_far.saturating_add(count)));
    }

    fn add_finding(
        &mut self,
        severity: Severity,
        summary: String,
        fix: impl Into<String>,
    ) -> Draft<'_> {
        if self.findings.len() == MOST_FINDINGS {
            return Draft(None);
        }
        let finding = Finding {
            severity,
            summary,
            fix: fix.into(),
            ..Finding::default()
        };
        self.findings.push((finding, 0));
        Draft(self.findings.last_mut())
    }

    /// Runs `check` on each of `nics`. One that can't be checked doesn't stop the others.
    fn for_each_nic<'a>(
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
        if let Some((finding, _)) = &mut self.0
            && let Some(number) = number
        {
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

    /// Ranks it as if it had lost this many packets, so that a cause comes before its symptoms.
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

/// Says that `what` is missing, with the snapshot's own reason if it has one.
fn missing(snapshot: &Snapshot, what: &str) -> String {
    match snapshot.why_absent(what) {
        Some(reason) => format!("no {what}: {reason}"),
        None => format!("no {what} in the samples"),
    }
}

/// The same for something that belongs to one NIC.
fn missing_of(delta: &HostDelta<'_>, what: &str, nic: &Nic) -> String {
    missing(delta.now, &format!("{what} of {}", nic.name))
}

/// The value, or why `what` is missing.
fn need<T>(value: Option<T>, snapshot: &Snapshot, what: &str) -> Result<T, String> {
    value.ok_or_else(|| missing(snapshot, what))
}

/// Fails if the snapshot says that `what` could not be read.
fn need_readable(snapshot: &Snapshot, what: &str) -> Checked {
    match snapshot.why_absent(what) {
        Some(_) => Err(missing(snapshot, what)),
        None => Ok(()),
    }
}

fn need_of<T>(value: Option<T>, delta: &HostDelta<'_>, what: &str, nic: &Nic) -> Result<T, String> {
    value.ok_or_else(|| missing_of(delta, what, nic))
}

/// The first sample. Without it, a counter only tells history.
fn need_two<'a>(delta: &HostDelta<'a>) -> Result<&'a Snapshot, String> {
    delta
        .before
        .ok_or_else(|| "it takes two samples to tell a problem from history".into())
}

/// The interfaces that are up, or may be.
fn interfaces<'a>(
    delta: &HostDelta<'a>,
) -> Result<impl Iterator<Item = &'a Nic> + use<'a>, String> {
    if delta.now.nics.is_empty() {
        return Err(missing(delta.now, "interfaces"));
    }
    Ok(delta.now.nics.iter().filter(|nic| nic.is_up != Some(false)))
}

/// The hardware NICs that are up. A saved tree may not say which are up, and then those with queues
/// or IRQs are taken to be.
fn hardware<'a>(delta: &HostDelta<'a>) -> Result<impl Iterator<Item = &'a Nic> + use<'a>, String> {
    let knows_irqs = !delta.now.irqs.is_empty();
    Ok(interfaces(delta)?.filter(move |nic| {
        nic.kind.is_none() && (nic.is_up.is_some() || !knows_irqs || !nic.queues.is_empty())
    }))
}

fn busy_hardware<'a>(delta: &HostDelta<'a>) -> Result<impl Iterator<Item = &'a Nic>, String> {
    Ok(hardware(delta)?.filter(|nic| delta.is_busy(delta.nic_counter(nic, "rx_packets"))))
}

/// Whether a share is known, and at least `limit`.
fn reaches(share: Option<f64>, limit: f64) -> bool {
    share.is_some_and(|share| share >= limit)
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

/// `inet filter input`, ready for a command of `nft`.
fn chain_path(chain: &Chain) -> String {
    [&chain.family, &chain.table, &chain.name]
        .map(|word| quoted(word))
        .join(" ")
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// `1 packet`, `1,200 packets`.
fn plural(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    let ending = if count == 1 { "" } else { "s" };
    format!("{} {noun}{ending}", show_count(count))
}

/// The first few of `items`, and how many more there are.
fn first_few(items: &[String], separator: &str) -> String {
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
