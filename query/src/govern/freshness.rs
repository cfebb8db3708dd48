//! Tells the states of the tables that rules read apart, so that a compiled rule is never used past one.

use std::collections::BTreeSet;

use quire_model::rules::Rules;
use quire_model::{CommitId, Period, Result, TableId, Timestamp};
use quire_store::Files;

use crate::Branch;

/// For each table, its last commit and the next time at which a row of it may start or stop being valid.
pub(crate) async fn states(rules: &Rules, main: &Branch, files: &Files) -> Result<Vec<(CommitId, Timestamp)>> {
    let tables: BTreeSet<_> =
        rules.all().flat_map(|(_, rule)| &rule.stored.reads).map(|read| TableId(read.id)).collect();
    let (now, mut states) = (main.snapshot.now, Vec::new());
    for table in tables {
        let commit = main.snapshot.table(table).last_commit;
        let key = format!("unchanged{table}@{commit}");
        let unchanged = match files.cache.held::<Period>(&key).filter(|known| known.covers(Period::at(now))) {
            Some(known) => known,
            None => {
                let until = async { main.snapshot.open(table, files).await?.unchanged_until(now).await };
                files.cache.hold(key, Period { from: now, to: Box::pin(until).await? }, 0)
            }
        };
        states.push((commit, unchanged.to));
    }
    Ok(states)
}
