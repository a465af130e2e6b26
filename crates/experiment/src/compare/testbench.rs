//! What an experiment needs of its hosts. [`super::TrialRunner`] provides it on real ones.

use shortwire_base::{Error, Result};
use shortwire_model::condition::Metric;
use shortwire_model::tune::{Change, Plan};
use shortwire_sys::stop::Stop;

use super::Sample;
use super::variant::VariantSpec;

/// The round number of a trial that only shows whether a variant can run.
pub const REHEARSAL: usize = 0;

/// Such as `gro=off`.
pub fn label(change: &Change) -> String {
    format!("{}={}", change.key, change.value)
}

/// A variant that has been checked against the hosts.
pub struct Admitted {
    pub spec: VariantSpec,
    pub server_plan: Plan,
    pub client_plan: Plan,
    /// Its settings that the hosts had already, as `key=value`.
    pub in_force: Vec<String>,
}

/// The hosts that trials run on.
pub trait Testbench {
    fn stop(&self) -> &Stop;
    /// Where the trials run, as the document names it.
    fn place(&self) -> Option<String>;
    fn can_start_servers(&self) -> bool;
    /// Checks that the variant suits this place, and claims its interfaces against other
    /// experiments. An error ends the experiment, even if its variants are optional.
    fn reserve(&mut self, spec: &VariantSpec) -> Result<()>;
    /// Checks that the hosts have the variant's settings. An optional variant that fails this is
    /// skipped.
    fn admit(&mut self, spec: VariantSpec) -> Result<Admitted>;
    /// Applies the variant's settings and setup, measures once, and undoes them.
    fn trial(
        &mut self,
        variant: &Admitted,
        name: &str,
        round: usize,
        metric: &Metric,
    ) -> Result<Sample>;
    /// What could not be undone. After that, no trial would mean anything.
    fn restore_failures(&self) -> &[String];

    /// The same result, or else an error that has all that could not be restored.
    fn with_restore_failures<T>(&self, result: Result<T>) -> Result<T> {
        if self.restore_failures().is_empty() {
            return result;
        }
        let mut message = result
            .err()
            .map_or("it was interrupted.".into(), |error| error.to_string());
        for failure in self.restore_failures() {
            message += &format!(" Not restored: {failure}");
        }
        Err(Error::failed(message))
    }
}
