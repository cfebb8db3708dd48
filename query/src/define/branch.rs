//! A new branch: the source's definitions, and a manifest that shares its files.

use quire_model::catalog::{self, Level, Relation};
use quire_model::{BranchId, Result, refuse};
use quire_proto::entry::Kind;
use quire_proto::{Branch, FlushRequest};
use quire_store::{Staging, layout, manifest};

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
    let first_manifest = Some(manifest::write(&mut manifest::fork(&snapshot.manifest, at), named, &mut staging).await?);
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
