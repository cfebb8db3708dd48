//! Works out what closures make of a version: rectangles, with system time on one side and valid time on the other.

use std::collections::BTreeMap;
use std::sync::Arc;

use quire_model::{Period, Timestamp, Window};

use crate::closures::{ClosureList, Cut};
use crate::timeline::Written;

/// A version was believed, during `system`, to hold during `valid`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Fragment {
    pub system: Period,
    pub valid: Period,
}

/// The closures that can name the versions of one part.
#[derive(Clone, Default)]
pub(crate) struct Cutter(pub Vec<Arc<ClosureList>>);

impl Cutter {
    /// Calls `found` with the place of each of these versions, which are ascending, and each fragment of it that the
    /// window shows. Fragments are not clipped to the window, and closures after it count for nothing.
    pub fn cut(
        &self,
        versions: &[u64],
        written: impl Iterator<Item = Written>,
        window: Window,
        mut found: impl FnMut(usize, Fragment),
    ) {
        let mut cuts = Vec::new();
        self.0.iter().for_each(|list| list.find(versions, &mut cuts));
        cuts.retain(|(_, cut)| cut.time < window.system.to && !cut.range.is_empty());
        cuts.sort_unstable();
        let mut cuts = cuts.as_slice();
        for (place, (version, written)) in versions.iter().zip(written).enumerate() {
            let own;
            (own, cuts) = cuts.split_at(cuts.iter().take_while(|(named, _)| named == version).count());
            fragments(written, own, |fragment| {
                if window.shows(fragment.system, fragment.valid) {
                    found(place, fragment);
                }
            });
        }
    }

    /// The valid periods of one version that the window shows.
    pub fn periods(&self, version: u64, written: Written, window: Window) -> Vec<Period> {
        let mut periods = Vec::new();
        if !self.0.iter().any(|list| list.surely_gone(window).is_some_and(|gone| gone.contains(version))) {
            self.cut(&[version], std::iter::once(written), window, |_, fragment| periods.push(fragment.valid));
        }
        periods
    }
}

/// A closure ends the belief in each piece that it touches, and starts one in whatever it leaves of that piece.
fn fragments(written: Written, cuts: &[(u64, Cut)], mut found: impl FnMut(Fragment)) {
    let whole = Fragment { system: Period::since(written.at), valid: written.period };
    if cuts.is_empty() {
        return found(whole);
    }
    let mut believed = BTreeMap::from([(whole.valid.from, whole)]);
    for (_, cut) in cuts {
        let last_touched = |believed: &BTreeMap<Timestamp, Fragment>| {
            believed
                .range(..cut.range.to)
                .next_back()
                .map(|(_, piece)| *piece)
                .filter(|piece| piece.valid.overlaps(cut.range))
        };
        while let Some(piece) = last_touched(&believed) {
            believed.remove(&piece.valid.from);
            found(Fragment { system: Period { to: cut.time, ..piece.system }, ..piece });
            let left = piece.valid.without(cut.range);
            believed.extend(left.map(|valid| (valid.from, Fragment { system: Period::since(cut.time), valid })));
        }
    }
    believed.into_values().for_each(found);
}
