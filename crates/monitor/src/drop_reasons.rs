//! What the probes add to two snapshots, for `doctor`, `top` and the checks of `watch`.

use shortwire_host::doctor::Extras;
use shortwire_host::read::Place;
use shortwire_trace::DropWatch;

/// The kernel's reasons for its drops, with conntrack's part in them.
pub struct DropReasons {
    watch: Result<DropWatch, String>,
    conntrack_drops: Option<u32>,
}

impl DropReasons {
    pub fn start(place: &Place) -> Self {
        let mut reasons = Self {
            watch: DropWatch::start(&place.network),
            conntrack_drops: None,
        };
        // Discard the drops from while the probes were loading, since no snapshot covers that time.
        reasons.take(place);
        reasons
    }

    pub fn watch(&mut self) -> Result<&mut DropWatch, String> {
        self.watch.as_mut().map_err(|reason| reason.clone())
    }

    /// Those since the last call. Conntrack is read on both sides of them, so that none of its
    /// drops is left over.
    pub fn take(&mut self, place: &Place) -> Extras {
        let earlier = std::mem::replace(&mut self.conntrack_drops, place.conntrack_drops());
        let traced = Some(self.watch().and_then(DropWatch::take));
        let conntrack_drops = place
            .conntrack_drops()
            .map(|now| now.wrapping_sub(earlier.unwrap_or(0)).into());
        Extras {
            traced,
            conntrack_drops,
            ..Extras::default()
        }
    }
}
