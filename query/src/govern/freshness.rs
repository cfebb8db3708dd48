//! Tells the states of a table apart, so that no compiled rule and no cached result is used past one.

use std::collections::BTreeSet;

use quire_model::rules::Rules;
use quire_model::{CommitId, Period, Result, TableId, Timestamp};
use quire_store::Files;

use crate::Branch;

/// Its last commit, and the next time at which a row of it may start or stop being valid.
pub(crate) async fn state(branch: &Branch, table: TableId, files: &Files) -> Result<(CommitId, Timestamp)> {
    let (now, commit) = (branch.snapshot.now, branch.snapshot.table(table).last_commit);
    let key = format!("unchanged{table}@{commit} of {}", branch.id);
    let unchanged = match files.cache.held::<Period>(&key).filter(|known| known.covers(Period::at(now))) {
        Some(known) => known,
        None => {
            let until = async { branch.snapshot.open(table, files).await?.unchanged_until(now).await };
            files.cache.hold(key, Period { from: now, to: Box::pin(until).await? }, 0)
        }
    };
    Ok((commit, unchanged.to))
}

/// Of each table that the rules read.
pub(crate) async fn states(rules: &Rules, main: &Branch, files: &Files) -> Result<Vec<(CommitId, Timestamp)>> {
    let tables: BTreeSet<_> =
        rules.all().flat_map(|(_, rule)| &rule.stored.reads).map(|read| TableId(read.id)).collect();
    let mut states = Vec::new();
    for table in tables {
        states.push(state(main, table, files).await?);
    }
    Ok(states)
}
