//! What a derived table comes of, and how far behind that it is. No file is read to tell.

use std::collections::BTreeSet;

use quire_model::catalog::Relation;
use quire_model::{Code, CommitId, Result, Table, TableId, Timestamp};
use quire_proto::{Progress, Upkeep};
use sha2::{Digest, Sha256};

use super::upkeep_of;
use crate::Scope;

/// A state of a table's sources: their last commit, and a time.
#[derive(Debug, Clone, Copy)]
pub struct Goal(CommitId, Timestamp);

pub struct Standing {
    /// The tables whose rows it comes of.
    pub(crate) sources: BTreeSet<TableId>,
    pub(super) recipe: u64,
    /// `None` if it has made no step under today's definitions.
    pub(crate) progress: Option<Progress>,
    /// The sources as the scope has them.
    pub goal: Goal,
}

impl Standing {
    pub fn of(scope: &Scope, table: &Table) -> Result<Self> {
        let (branch, mut recipe, mut sources) = (scope.branch()?, Sha256::new(), BTreeSet::new());
        let mut add = |text: &str| recipe.update(format!("{} {text}", text.len()));
        add(&table.derivation.as_ref().map_or(0, |derivation| derivation.made_in).to_string());
        for texts in table.texts() {
            sources.insert(TableId(texts.table));
            // An extractor's rows name their fields.
            for field in texts.fields.iter().filter(|_| table.find("field").is_some()) {
                add(&scope.source(texts.table)?.field_with(*field)?.name);
            }
        }
        let (mut waiting, mut seen) = (Vec::from_iter(upkeep_of(table).map(|_| table.id.0)), BTreeSet::new());
        while let Some(id) = waiting.pop() {
            match scope.catalog.relation_with(branch.id, id).filter(|_| seen.insert(id)) {
                Some(Relation::View(view)) => {
                    add(&view.stored.query);
                    waiting.extend(&view.stored.reads);
                }
                Some(Relation::Table(read)) => {
                    for field in &read.fields {
                        let filters = field.analyzer.iter().flat_map(|analyzer| &analyzer.filters);
                        [&field.id.to_string(), &field.name].into_iter().chain(filters).for_each(|text| add(text));
                    }
                    let embedded =
                        read.fields.iter().filter_map(|field| Some(TableId(field.embedding.as_ref()?.table)));
                    let embedded = embedded.filter(|_| upkeep_of(table) == Some(Upkeep::Recomputed));
                    for source in embedded.chain([read.id]) {
                        add(&source.to_string());
                        sources.insert(source);
                    }
                }
                None => {}
            }
        }
        let recipe = u64::from_le_bytes(recipe.finalize().as_chunks().0[0]);
        let changed = sources.iter().map(|source| branch.snapshot.table(*source).last_commit).max();
        let progress = branch.snapshot.table(table.id).progress.filter(|progress| progress.recipe == recipe);
        Ok(Self { sources, recipe, progress, goal: Goal(changed.unwrap_or_default(), scope.now) })
    }

    pub fn has_reached(&self, Goal(commit, time): Goal) -> bool {
        self.progress.is_some_and(|progress| commit.0 <= progress.commit && time < Timestamp::end(progress.holds_until))
    }

    pub fn is_current(&self) -> bool {
        self.has_reached(self.goal)
    }

    /// The last commit that it covers.
    pub(super) fn covered(&self) -> u64 {
        self.progress.map_or(0, |progress| progress.commit)
    }

    /// At most so many commits to its sources are not covered.
    pub(super) fn lag(&self) -> u64 {
        self.goal.0.0.saturating_sub(self.covered())
    }
}

/// The last commit that all the branch's derived data covers, if some of it is behind.
pub fn offset(scope: &Scope) -> Result<Option<CommitId>> {
    let derived = scope.catalog.tables(scope.branch()?.id).filter(|table| table.derivation.is_some());
    least_covered(derived.map(|table| Standing::of(scope, table)))
}

/// A derivation whose sources cannot be found has no lag to count. It fails alone, and `INFO` has its error.
fn least_covered(standings: impl IntoIterator<Item = Result<Standing>>) -> Result<Option<CommitId>> {
    let lacks_source = |found: &Result<Standing>| found.as_ref().is_err_and(|cause| cause.code == Code::Damaged);
    let standings = standings.into_iter().filter(|found| !lacks_source(found)).collect::<Result<Vec<_>>>()?;
    Ok(standings.iter().filter(|standing| standing.lag() > 0).map(|standing| CommitId(standing.covered())).min())
}

#[cfg(test)]
mod tests {
    use quire_model::error;

    use super::*;

    #[test]
    fn the_offset_passes_over_a_missing_source_and_no_other_fault() {
        let at = |commit: u64, changed: u64| -> Standing {
            let progress = Some(Progress { commit, ..Progress::default() });
            Standing { sources: BTreeSet::new(), recipe: 0, progress, goal: Goal(CommitId(changed), Timestamp(0)) }
        };
        let missing = || error!(Damaged, "a source is missing");
        assert_eq!(least_covered([Ok(at(2, 2)), Err(missing())]), Ok(None));
        assert_eq!(least_covered([Ok(at(7, 9)), Err(missing()), Ok(at(5, 9)), Ok(at(2, 2))]), Ok(Some(CommitId(5))));
        let other = error!(Internal, "another fault");
        assert_eq!(least_covered([Ok(at(5, 9)), Err(other.clone())]), Err(other));
    }
}
