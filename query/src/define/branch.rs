//! A new branch: the source's definitions, and a manifest that shares its files.

use quire_model::catalog::{self, Level, Relation};
use quire_model::{BranchId, Period, Result, SystemField, Timestamp, Window, refuse};
use quire_proto::entry::Kind;
use quire_proto::{Branch, FlushRequest};
use quire_store::{Staging, TableReader, layout, manifest};

use super::Proposal;
use crate::syntax::Span;
use crate::{Scope, when};

/// The work is that of a flush and of one manifest, whatever the size of the data.
pub(super) async fn define(scope: &Scope, database: u64, name: &str, source: Option<&str>) -> Result<Proposal> {
    let (catalog, copies, files) = (&scope.catalog, &scope.branch()?.copies, &scope.engine.files);
    let source = source.map_or(Ok(scope.branch()?.id.0), |source| catalog.child(Level::Branch, database, source))?;
    let commit = match scope.as_of.as_deref() {
        None => None,
        Some(Span::AsOfCommit(number)) => Some(when::commit(scope, number)?),
        Some(_) => refuse!(NotSupported, "a branch starts AS OF COMMIT n; system.commits has the time of each"),
    };
    let at = match commit {
        Some(commit) => Some((commit, when::time_of(&copies.snapshot(BranchId(source)).await?, commit, files).await?)),
        None => None,
    };
    copies.writer.flush(FlushRequest { branch: source }).await?;
    let id = catalog.next_id;
    // Before the snapshot, whose pins are then of the same session or a later one.
    let mut staging = Staging::new(files.clone(), BranchId(id), scope.branch()?.snapshot.epoch);
    let snapshot = copies.snapshot(BranchId(source)).await?;
    staging.keep(layout::files_in(&snapshot.manifest));
    let named = |table| catalog.table_with(BranchId(source), table).is_some_and(|table| table.name != catalog::UNNAMED);
    let mut first = manifest::fork(&snapshot.manifest, at);
    for topic in catalog.tables(BranchId(source)).filter(|table| table.topic.is_some()) {
        if let Some(((_, time), listed)) = at.zip(first.tables.get_mut(&topic.id.0))
            && let Some(last) = last_offset(&snapshot.open(topic.id, files).await?, time).await?
        {
            listed.serials.insert(SystemField::Version.id().0, last as i64);
        }
    }
    let first_manifest = Some(manifest::write(&mut first, named, &mut staging).await?);
    let relations = catalog.relations(BranchId(source)).map(|(name, relation)| {
        let kind = match (relation, at) {
            (Relation::Table(table), Some((_, time))) => Kind::Table(table.constrained_as_of(time).stored()),
            (Relation::Table(table), None) => Kind::Table(table.stored()),
            (Relation::View(view), _) => Kind::View(view.stored.clone()),
        };
        catalog::entry(id, relation.id().0, name, kind)
    });
    let branch = catalog::entry(database, id, name, Kind::Branch(Branch { source, first_manifest }));
    Ok(Proposal { drop: Vec::new(), put: [branch].into_iter().chain(relations).collect(), files: Some(staging) })
}

/// What a topic's last offset was at the time, as far as the messages that it retains tell.
async fn last_offset(topic: &TableReader, time: Timestamp) -> Result<Option<u64>> {
    let (then, mut last, mut firsts) = (Window { system: Period::at(time), ..Window::ALL }, None, Vec::new());
    for part in topic.parts.iter() {
        last = last.max(topic.allowed(part, then).await?.id_span().await?.map(|(_, last)| last));
        firsts.extend(topic.allowed(part, Window::ALL).await?.id_span().await?.map(|(first, _)| first));
    }
    Ok(last.or(firsts.into_iter().min().map(|first| first - 1)))
}
