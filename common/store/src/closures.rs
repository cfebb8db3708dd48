//! Closures: "from this commit on, these versions no longer hold in this valid-time range".
//!
//! They name versions by id, not by position, so they stay right wherever a flush or a merge moves the rows.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::RangeInclusive;

use bytes::Bytes;
use prost::Message;
use quire_model::{Period, Result, Timestamp, VersionId, Window};
use quire_proto::{Closure, Stamp};
use roaring::RoaringTreemap;

use crate::bitmaps;

/// A closure of more versions than this is kept as a set; a smaller one, as an entry for each.
const WIDE: u64 = 256;
/// For more versions than this, a set is intersected with them, and not asked about each.
const FEW: usize = 16;

/// What a closure does to each version that it names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cut {
    pub time: Timestamp,
    pub range: Period,
    pub commit: u64,
    /// A place among its list's provenances.
    pub by: u32,
}

impl Cut {
    /// Whether it leaves nothing from its own time on, as a plain update or delete does.
    fn ends(self) -> bool {
        self.range.covers(Period::since(self.time))
    }
}

/// Turns the provisional ids that a closure names into real ones, which start at `first`.
pub fn give_ids(closure: &mut Closure, first: u64) -> Result<()> {
    let mut versions = bitmaps::decode(&closure.versions)?;
    if versions.max().is_some_and(|last| last >= VersionId::PROVISIONAL) {
        let own: Vec<_> = bitmaps::version_runs(&versions).filter(|run| run.start >= VersionId::PROVISIONAL).collect();
        versions.remove_range(VersionId::PROVISIONAL..);
        for run in own {
            versions.insert_range(run.start - VersionId::PROVISIONAL + first..run.end - VersionId::PROVISIONAL + first);
        }
        closure.versions = bitmaps::encode(versions);
    }
    Ok(())
}

/// Closures on their way to a [`ClosureList`].
#[derive(Default)]
pub(crate) struct Gathering {
    pub narrow: Vec<(u64, Cut)>,
    pub wide: Vec<(RoaringTreemap, Cut)>,
    /// Encoded, each with its place.
    provenances: HashMap<Bytes, u32>,
}

impl Gathering {
    pub fn add(&mut self, closure: &Closure, stamp: &Stamp) -> Result<()> {
        let to = if closure.until_commit { Some(stamp.time) } else { closure.to };
        let range = Period { from: Timestamp(closure.from.unwrap_or(stamp.time)), to: Timestamp::end(to) };
        let by = self.place_of(stamp.provenance.as_ref().map(Message::encode_to_vec).unwrap_or_default().into());
        self.add_set(
            bitmaps::decode(&closure.versions)?,
            Cut { time: Timestamp(stamp.time), range, commit: stamp.commit, by },
        );
        Ok(())
    }

    fn add_set(&mut self, versions: RoaringTreemap, cut: Cut) {
        if versions.len() > WIDE {
            self.wide.push((versions, cut));
        } else {
            self.narrow.extend(versions.iter().map(|version| (version, cut)));
        }
    }

    pub fn place_of(&mut self, provenance: Bytes) -> u32 {
        let next = self.provenances.len() as u32;
        *self.provenances.entry(provenance).or_insert(next)
    }

    /// Adds what a list says of some versions, or of all.
    pub fn take(&mut self, list: &ClosureList, only: Option<&RoaringTreemap>) {
        let mut places = vec![None; list.provenances.len()];
        let mut moved = |this: &mut Self, cut: &Cut| Cut {
            by: *places[cut.by as usize]
                .get_or_insert_with(|| this.place_of(list.provenances[cut.by as usize].clone())),
            ..*cut
        };
        let span = only.map_or(0..=u64::MAX, |only| only.min().unwrap_or(0)..=only.max().unwrap_or(0));
        for (version, cut) in list.narrow_in(span).iter().filter(|(id, _)| only.is_none_or(|only| only.contains(*id))) {
            let cut = moved(self, cut);
            self.narrow.push((*version, cut));
        }
        for (versions, cut) in &list.wide {
            let versions = only.map_or_else(|| versions.clone(), |only| versions & only);
            if !versions.is_empty() {
                let cut = moved(self, cut);
                self.add_set(versions, cut);
            }
        }
    }

    pub fn finish(self) -> ClosureList {
        let Self { mut narrow, wide, provenances } = self;
        narrow.sort_unstable();
        let mut provenances: Vec<_> = provenances.into_iter().collect();
        provenances.sort_unstable_by_key(|(_, place)| *place);
        let provenances = provenances.into_iter().map(|(provenance, _)| provenance).collect();
        let mut list = ClosureList { narrow, wide, provenances, ..ClosureList::default() };
        list.last_time = list.cuts().map(|cut| cut.time).max().unwrap_or(Timestamp::EVER);
        (list.ended, list.trimmed) = (list.named(Cut::ends), list.named(|cut| !cut.ends()));
        list
    }
}

/// Closures, summed up so that a read of the present need not look at each.
#[derive(Default)]
pub(crate) struct ClosureList {
    /// In the order of their versions.
    pub narrow: Vec<(u64, Cut)>,
    pub wide: Vec<(RoaringTreemap, Cut)>,
    pub provenances: Vec<Bytes>,
    pub last_time: Timestamp,
    /// Versions that a closure [ends](Cut::ends), and those that any other names.
    ended: RoaringTreemap,
    trimmed: RoaringTreemap,
}

impl ClosureList {
    pub fn len(&self) -> usize {
        self.narrow.len() + self.wide.len()
    }

    pub fn memory_bytes(&self) -> usize {
        let sets = self.wide.iter().map(|(versions, _)| versions).chain([&self.ended, &self.trimmed]);
        size_of_val(self.narrow.as_slice())
            + sets.map(|versions| versions.serialized_size() + 128).sum::<usize>()
            + self.provenances.iter().map(Bytes::len).sum::<usize>()
    }

    pub fn cuts(&self) -> impl Iterator<Item = &Cut> + Clone {
        self.narrow.iter().map(|(_, cut)| cut).chain(self.wide.iter().map(|(_, cut)| cut))
    }

    /// The versions that some of its closures name.
    pub fn named(&self, counts: impl Fn(Cut) -> bool) -> RoaringTreemap {
        let mut named = RoaringTreemap::new();
        for (version, _) in self.narrow.iter().filter(|(_, cut)| counts(*cut)) {
            // A version that is named twice is refused the second time.
            let _ = named.try_push(*version);
        }
        self.wide.iter().filter(|(_, cut)| counts(*cut)).fold(named, |named, (versions, _)| named | versions)
    }

    fn narrow_in(&self, span: RangeInclusive<u64>) -> &[(u64, Cut)] {
        let from = &self.narrow[self.narrow.partition_point(|(version, _)| version < span.start())..];
        &from[..from.partition_point(|(version, _)| version <= span.end())]
    }

    /// The versions that the window surely does not show, if the summary tells them.
    pub fn surely_gone(&self, window: Window) -> Option<&RoaringTreemap> {
        (self.last_time <= window.system.from.min(window.valid_span().from)).then_some(&self.ended)
    }

    /// The versions that the window surely does not show, and those that need a look at their fragments.
    pub fn verdicts(&self, window: Window) -> [Cow<'_, RoaringTreemap>; 2] {
        if let Some(gone) = self.surely_gone(window) {
            return [gone, &self.trimmed].map(Cow::Borrowed);
        }
        let removes = |cut: Cut| cut.time <= window.system.from && cut.range.covers(window.valid_span());
        let matters = |cut: Cut| cut.time < window.system.to && cut.range.overlaps(window.valid_span());
        [self.named(removes), self.named(|cut| matters(cut) && !removes(cut))].map(Cow::Owned)
    }

    /// Whether any closure leaves something of its version after its own time.
    pub fn trims(&self) -> bool {
        !self.trimmed.is_empty()
    }

    pub fn names(&self, version: u64) -> bool {
        self.ended.contains(version) || self.trimmed.contains(version)
    }

    /// Adds the closures of these versions, which are ascending, to `found`.
    pub fn find(&self, versions: &[u64], found: &mut Vec<(u64, Cut)>) {
        let named: Vec<u64> = versions.iter().copied().filter(|version| self.names(*version)).collect();
        named.iter().for_each(|version| found.extend(self.narrow_in(*version..=*version)));
        let many = (named.len() > FEW && !self.wide.is_empty()).then(|| named.iter().collect::<RoaringTreemap>());
        for (set, cut) in &self.wide {
            match &many {
                Some(many) => found.extend((many & set).iter().map(|version| (version, *cut))),
                None => {
                    found.extend(named.iter().filter(|version| set.contains(**version)).map(|version| (*version, *cut)))
                }
            }
        }
    }
}
