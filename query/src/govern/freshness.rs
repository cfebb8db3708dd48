//! Tells the states of the tables that rules read apart, so that a compiled rule is never used past one.

use std::collections::BTreeSet;

use futures::TryStreamExt;
use quire_model::rules::Rules;
use quire_model::{CommitId, Period, Result, SystemField, TableId, Timestamp, Window};
use quire_store::{Files, periods_of};

use crate::Branch;

/// For each table, its last commit and the next time at which a row of it starts or stops being valid.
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
                files.cache.hold(key, Period { from: now, to: Box::pin(next_change(main, table, files)).await? }, 0)
            }
        };
        states.push((commit, unchanged.to));
    }
    Ok(states)
}

async fn next_change(main: &Branch, table: TableId, files: &Files) -> Result<Timestamp> {
    let (now, ends) = (main.snapshot.now, [SystemField::ValidFrom, SystemField::ValidTo].map(SystemField::field));
    let mut rows = main.snapshot.open(table, files).await?.scan(ends.into(), Window::latest(Period::since(now)));
    let mut next = Timestamp::NEVER;
    while let Some(batch) = rows.try_next().await? {
        let ends =
            periods_of(batch.column(0), batch.column(1), now).into_iter().flat_map(|period| [period.from, period.to]);
        next = ends.filter(|end| *end > now).fold(next, Ord::min);
        tokio::task::coop::consume_budget().await;
    }
    Ok(next)
}
