//! Keeps the rule that a key has at most one version at any pair of times.

use std::collections::{BTreeMap, HashMap, hash_map};
use std::sync::Arc;

use arrow::array::ArrayRef;
use futures::TryStreamExt;
use quire_model::convert::value_text;
use quire_model::names::printable;
use quire_model::{Code, Error, Field, Period, Result, Timestamp, Window, error, refuse};
use roaring::RoaringBitmap;

use crate::fragments::Cutter;
use crate::shared_keys::{Entry, SharedKeys};
use crate::timeline::Timeline;
use crate::versions::Versions;
use crate::{Closing, TableReader, bitmaps};

/// Of one key's valid periods, and of the rows that wait for [`Rivals::decide`]. Both are held in memory.
const MAX_HELD: usize = 1_000_000;

/// What a new row does to a version, or an earlier new row, whose key and period it shares.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnOverlap {
    Refuse,
    Replace,
    /// Ends where the key's next version begins, and replaces what it still overlaps.
    ReplaceUntilNext,
    Skip,
}

/// Fields whose values no two versions may share within a window of valid time.
#[derive(Clone, Copy)]
pub struct Unique<'a> {
    pub fields: &'a [Field],
    pub window: Period,
    pub on_overlap: OnOverlap,
}

/// One row's values of some fields, as `(a, b) = (1, x)`.
pub fn key_text(fields: &[Field], columns: &[ArrayRef], row: usize) -> String {
    let names: Vec<_> = fields.iter().map(|field| field.name.as_str()).collect();
    let values: Vec<_> =
        columns.iter().map(|column| value_text(column, row).chars().take(120).collect::<String>()).collect();
    printable(&format!("({}) = ({})", names.join(", "), values.join(", ")))
}

/// Refuses fields whose values two versions share somewhere in the window.
pub async fn check_unique(table: &TableReader, fields: &[Field], window: Period) -> Result<()> {
    let (nothing, rule) =
        (TableReader { parts: [].into(), ..table.clone() }, Unique { fields, window, on_overlap: OnOverlap::Refuse });
    let settled = Closing::after(window.from).settle(&nothing, table, &[rule]).await;
    settled.map(drop).map_err(|error| Error { row: None, ..error })
}

impl Closing {
    /// Applies the rules to each new row in turn, and gathers the closures that follow.
    pub async fn settle(&mut self, existing: &TableReader, new: &TableReader, rules: &[Unique<'_>]) -> Result<()> {
        let (refusing, others): (Vec<&Unique>, Vec<_>) =
            rules.iter().partition(|rule| rule.on_overlap == OnOverlap::Refuse);
        let mut rivals = (others.len() > 1).then(Rivals::default);
        // Rows that are skipped or replaced must be out of the way before any is refused.
        for rule in others {
            self.apply(existing, new, *rule, rivals.as_mut()).await?;
        }
        rivals.map_or(Ok(()), |rivals| rivals.decide(self))?;
        for rule in refusing {
            self.apply(existing, new, *rule, None).await?;
        }
        Ok(())
    }

    async fn apply(
        &mut self,
        existing: &TableReader,
        new: &TableReader,
        Unique { fields, window, on_overlap }: Unique<'_>,
        mut rivals: Option<&mut Rivals>,
    ) -> Result<()> {
        let earliest = new.parts.iter().map(|part| part.starts().0).min().unwrap_or(Timestamp::NEVER);
        // One instant more, to see what ends with the commit.
        let window = Window::latest(window.intersection(Period::since(earliest.previous())));
        let [mut old_side, mut new_side] =
            [existing, new].map(|table| Side { table, window, parts: HashMap::new(), permitted: HashMap::new() });
        let mut shared = SharedKeys::new(existing, new, fields, window).await?;
        while shared.next_key().await? {
            let (mut held, mut hidden) = (Held::default(), Held::default());
            while let Some(entry) = shared.next_old().await? {
                let (version, periods) = old_side.periods(entry).await?;
                let periods = self.cut(version, periods);
                held.add(&periods, version)?;
                if on_overlap != OnOverlap::Refuse && !periods.is_empty() && old_side.hides(entry).await? {
                    hidden.add(&periods, version)?;
                }
            }
            rivals.iter_mut().for_each(|rivals| rivals.next_key());
            while let Some(entry) = shared.next_new().await? {
                let (row, periods) = new_side.periods(entry).await?;
                let mut periods = self.cut(row, periods);
                // A hidden version is not replaced, and is no reason to skip a row in silence.
                if hidden.overlaps(&periods) {
                    let taken = duplicate(new, entry, row, fields).await?;
                    let message = format!("{}, which the caller may not replace,", taken.message);
                    return Err(match on_overlap {
                        OnOverlap::Skip => taken,
                        _ => Error { code: Code::Denied, message, ..taken },
                    });
                }
                if let (OnOverlap::ReplaceUntilNext, Some(first)) = (on_overlap, periods.first())
                    && let Some(next) = held.next_start(first.from)
                {
                    self.close(row, Period::since(next))?;
                    periods = self.cut(row, periods);
                }
                match (on_overlap, &mut rivals) {
                    (OnOverlap::Replace | OnOverlap::ReplaceUntilNext, _) => {
                        for period in &periods {
                            for version in held.clear(*period) {
                                self.close(version, *period)?;
                            }
                        }
                        held.add(&periods, row)?;
                    }
                    (OnOverlap::Refuse, _) if held.overlaps(&periods) => {
                        return Err(duplicate(new, entry, row, fields).await?);
                    }
                    (OnOverlap::Skip, _) if held.overlaps(&periods) => self.drop_row(row)?,
                    (_, Some(rivals)) => rivals.push(row, periods)?,
                    (_, None) => held.add(&periods, row)?,
                }
            }
            // A version that ends with the commit is clear of one that starts later only while that is so.
            if held.overlapping(Period::at(self.at_commit.previous())).any(|(period, _)| period.to == self.at_commit) {
                self.assume_before(held.next_start(self.at_commit).unwrap_or(Timestamp::NEVER));
            }
        }
        Ok(())
    }

    fn drop_row(&mut self, row: u64) -> Result<()> {
        self.close(row, Period::ALL).map(drop)
    }
}

async fn duplicate(new: &TableReader, entry: Entry, version: u64, fields: &[Field]) -> Result<Error> {
    let part = &new.parts[entry.part];
    let mut rows = part.read(&new.files, fields.into(), bitmaps::positions(entry.position..entry.position + 1)).await?;
    let key = rows.try_next().await?.map(|row| key_text(fields, row.columns(), 0)).unwrap_or_default();
    Ok(error!(DuplicateKey, "duplicate key {key}")
        .at_row(version.saturating_sub(new.parts[0].version_span().start) as usize))
}

/// New rows that share values with each other, under several rules that skip. A row that one rule skips takes nothing
/// under another, so they can be decided only together, in the order of their write.
#[derive(Default)]
struct Rivals {
    /// A row, the number of a value that it wants, and when.
    claims: Vec<(u64, usize, Vec<Period>)>,
    /// Where the claims on the current value start, which also numbers it.
    value: usize,
}

impl Rivals {
    fn next_key(&mut self) {
        self.value = self.claims.len();
    }

    fn push(&mut self, row: u64, periods: Vec<Period>) -> Result<()> {
        if self.claims.len() >= MAX_HELD {
            refuse!(
                Limit,
                "more than {MAX_HELD} rows repeat each other's unique values; name one key or index in ON CONFLICT"
            );
        }
        self.claims.push((row, self.value, periods));
        Ok(())
    }

    fn decide(mut self, closing: &mut Closing) -> Result<()> {
        self.claims.sort_unstable_by_key(|(row, ..)| *row);
        let mut values: HashMap<usize, Held> = HashMap::new();
        for claims in self.claims.chunk_by(|a, b| a.0 == b.0) {
            let row = claims[0].0;
            if claims.iter().any(|(_, value, periods)| values.get(value).is_some_and(|held| held.overlaps(periods))) {
                closing.drop_row(row)?;
            }
            for (_, value, periods) in claims {
                let periods = closing.cut(row, periods.clone());
                values.entry(*value).or_default().add(&periods, row)?;
            }
        }
        Ok(())
    }
}

/// The stretches of time in which one key is taken, and by what. They never overlap.
#[derive(Default)]
struct Held(BTreeMap<Timestamp, (Period, u64)>);

impl Held {
    fn add(&mut self, periods: &[Period], version: u64) -> Result<()> {
        self.0.extend(periods.iter().map(|period| (period.from, (*period, version))));
        if self.0.len() > MAX_HELD {
            refuse!(Limit, "a statement deals with at most {MAX_HELD} valid periods of one key");
        }
        Ok(())
    }

    fn overlapping(&self, period: Period) -> impl Iterator<Item = (Period, u64)> {
        self.0.range(..period.to).rev().map(|(_, held)| *held).take_while(move |(held, _)| held.to > period.from)
    }

    /// Where the first stretch begins that does so after the time.
    fn next_start(&self, time: Timestamp) -> Option<Timestamp> {
        self.0.range(time.next()..).next().map(|(start, _)| *start)
    }

    fn overlaps(&self, periods: &[Period]) -> bool {
        periods.iter().any(|period| self.overlapping(*period).next().is_some())
    }

    /// Frees the period, and returns what held any of it.
    fn clear(&mut self, period: Period) -> Vec<u64> {
        let overlapping: Vec<_> = self.overlapping(period).collect();
        for (held, version) in &overlapping {
            self.0.remove(&held.from);
            self.0.extend(held.without(period).map(|piece| (piece.from, (piece, *version))));
        }
        overlapping.into_iter().map(|(_, version)| version).collect()
    }
}

struct Side<'a> {
    table: &'a TableReader,
    window: Window,
    /// By part, once they were needed.
    parts: HashMap<usize, (Arc<Versions>, Arc<Timeline>, Cutter)>,
    /// By part: how often its permit was asked, and the last answer.
    permitted: HashMap<usize, (usize, RoaringBitmap)>,
}

impl Side<'_> {
    async fn hides(&mut self, Entry { part, position }: Entry) -> Result<bool> {
        /// After this many look-ups in one part, the whole of it is judged.
        const ONE_BY_ONE: usize = 16;
        if self.table.permit.is_none() {
            return Ok(false);
        }
        let (rows, (asked, permitted)) = (&self.table.parts[part], self.permitted.entry(part).or_default());
        if *asked <= ONE_BY_ONE {
            let wanted = if *asked < ONE_BY_ONE { position..position + 1 } else { 0..rows.row_count };
            (*asked, *permitted) = (*asked + 1, self.table.permitted(rows, bitmaps::positions(wanted)).await?);
        }
        Ok(!permitted.contains(position))
    }

    /// The entry's version, and where in the window it holds.
    async fn periods(&mut self, entry: Entry) -> Result<(u64, Vec<Period>)> {
        let (part, files) = (&self.table.parts[entry.part], &self.table.files);
        let (versions, timeline, cutter) = match self.parts.entry(entry.part) {
            hash_map::Entry::Occupied(known) => known.into_mut(),
            hash_map::Entry::Vacant(unknown) => unknown.insert((
                part.versions(files).await?,
                part.timeline(files, self.window).await?,
                self.table.cutter(part).await?,
            )),
        };
        let (version, written) = (versions.at(entry.position), timeline.at(entry.position));
        let periods =
            if written.at <= part.ceiling() { cutter.periods(version, written, self.window) } else { Vec::new() };
        Ok((version, periods.into_iter().map(|period| period.intersection(self.window.valid_span())).collect()))
    }
}
