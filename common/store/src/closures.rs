//! Closures: "from this commit on, these versions no longer hold in this valid-time range".
//!
//! They name versions by id, not by position, so they stay right wherever a flush or a merge moves the rows.

use std::sync::{Arc, OnceLock};

use quire_model::envelope::Format;
use quire_model::{Period, Result, Timestamp, error};
use quire_proto::{self as proto, File, Stamp};
use roaring::RoaringTreemap;

use crate::{Files, bitmaps};

pub(crate) const FORMAT: Format = Format { magic: *b"QCLO", version: 1 };
/// A closure of more versions than this is searched by its own bitmap, and is left out of the list's index.
const WIDE: u64 = 64;

pub(crate) struct Closure {
    versions: RoaringTreemap,
    range: Period,
    time: Timestamp,
}

impl Closure {
    pub fn new(stored: &proto::Closure, stamp: &Stamp) -> Result<Arc<Self>> {
        let range = Period { from: Timestamp(stored.from.unwrap_or(stamp.time)), to: Timestamp::end(stored.to) };
        Ok(Arc::new(Self { versions: bitmaps::decode(&stored.versions)?, range, time: Timestamp(stamp.time) }))
    }
}

/// Turns a closure's rows of its own write into version ids, once the write has its first id.
pub fn give_own_rows_ids(closure: &mut proto::Closure, first_version: u64) -> Result<()> {
    if !closure.own_rows.is_empty() {
        let mut versions = bitmaps::decode(&closure.versions)?;
        for run in bitmaps::version_runs(&bitmaps::decode(&std::mem::take(&mut closure.own_rows))?) {
            versions.insert_range(first_version + run.start..first_version + run.end);
        }
        closure.versions = bitmaps::encode(versions);
    }
    Ok(())
}

/// Closures in commit order, summed up so that a read of the present need not look at each.
pub(crate) struct ClosureList {
    pub closures: Vec<Arc<Closure>>,
    /// Versions that hold nowhere from `ended_by` on: what plain updates and deletes leave.
    ended: RoaringTreemap,
    ended_by: Timestamp,
    /// Versions that any other closure names.
    trimmed: RoaringTreemap,
    index: OnceLock<ClosureIndex>,
}

struct ClosureIndex {
    narrow: Vec<(u64, usize)>,
    wide: Vec<usize>,
}

impl ClosureList {
    pub fn new(closures: Vec<Arc<Closure>>) -> Self {
        let (mut ended, mut trimmed, mut ended_by) = (RoaringTreemap::new(), RoaringTreemap::new(), Timestamp::EVER);
        for closure in &closures {
            if closure.range.covers(Period::since(closure.time)) {
                ended |= &closure.versions;
                ended_by = ended_by.max(closure.range.from);
            } else {
                trimmed |= &closure.versions;
            }
        }
        Self { closures, ended, ended_by, trimmed, index: OnceLock::new() }
    }

    pub async fn of_file(files: &Files, file: &File) -> Result<Arc<Self>> {
        let read = async || {
            let stored: proto::ClosureFile = FORMAT.decode(&files.read_whole(file).await?, &file.path)?;
            let closures = stored.closures.iter().map(|closure| {
                Closure::new(
                    closure,
                    closure.stamp.as_ref().ok_or_else(|| error!(Damaged, "{} lacks a stamp", file.path))?,
                )
            });
            Ok((Self::new(closures.collect::<Result<_>>()?), 4 * file.bytes as usize))
        };
        files.cache.decoded(file.path.clone(), read).await
    }

    /// The versions that surely hold nowhere in the window, and those that need a look at their fragments.
    pub fn verdicts(&self, window: Period) -> (Option<&RoaringTreemap>, impl Iterator<Item = &RoaringTreemap>) {
        let gone = (self.ended_by <= window.from).then_some(&self.ended);
        (gone, [&self.trimmed].into_iter().chain(gone.is_none().then_some(&self.ended)))
    }

    pub fn names(&self, version: u64) -> bool {
        self.ended.contains(version) || self.trimmed.contains(version)
    }

    /// The closures that name the version, in commit order.
    fn of(&self, version: u64) -> impl Iterator<Item = &Closure> {
        let index = self.index.get_or_init(|| {
            let (wide, narrow): (Vec<_>, Vec<_>) =
                (0..self.closures.len()).partition(|at| self.closures[*at].versions.len() > WIDE);
            let narrow =
                narrow.into_iter().flat_map(|at| self.closures[at].versions.iter().map(move |version| (version, at)));
            let mut narrow: Vec<_> = narrow.collect();
            narrow.sort_unstable();
            ClosureIndex { narrow, wide }
        });
        let narrow = &index.narrow[index.narrow.partition_point(|(named, _)| *named < version)..];
        let mut places: Vec<_> = narrow.iter().take_while(|(named, _)| *named == version).map(|(_, at)| *at).collect();
        places.extend(index.wide.iter().filter(|at| self.closures[**at].versions.contains(version)));
        places.sort_unstable();
        places.into_iter().map(|at| self.closures[at].as_ref())
    }
}

/// A stretch of valid time in which a version still holds.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Fragment {
    pub period: Period,
    /// The time of the closure that last cut it.
    pub cut_at: Option<Timestamp>,
}

/// What the closures leave of a version's period, as far as it overlaps the window. The fragments are not clipped.
pub(crate) fn fragments(lists: &[Arc<ClosureList>], version: u64, period: Period, window: Period) -> Vec<Fragment> {
    if lists.iter().any(|list| list.verdicts(window).0.is_some_and(|gone| gone.contains(version))) {
        return Vec::new();
    }
    let mut left = vec![Fragment { period, cut_at: None }];
    for closure in lists.iter().filter(|list| list.names(version)).flat_map(|list| list.of(version)) {
        let cut: Vec<_> = left.extract_if(.., |fragment| fragment.period.overlaps(closure.range)).collect();
        let pieces = cut.into_iter().flat_map(|fragment| fragment.period.without(closure.range));
        left.extend(
            pieces.filter(|piece| piece.overlaps(window)).map(|period| Fragment { period, cut_at: Some(closure.time) }),
        );
    }
    left.retain(|fragment| fragment.period.overlaps(window));
    left
}
