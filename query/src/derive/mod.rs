//! Derived data. Each derivation fills one table, and each of its steps is one write to that table which also says how
//! far it has come. So a crash loses a whole step or none of it, and of two indexers that make one step, one is refused.

mod by_group;
mod by_row;
mod embeddings;
mod form;
mod present;
mod standing;
mod texts;
mod told;
mod views;

use std::sync::Arc;

use quire_model::{Code, Error, Period, Result, Table, Timestamp, Window, refuse};
use quire_proto::derivation::Kind;
use quire_proto::{CommitRequest, Footprint, Progress, Upkeep};
use quire_store::Staging;

pub(crate) use self::by_group::Groups;
pub(crate) use self::form::Form;
pub use self::standing::{Goal, Standing, offset};
pub use self::told::title;
pub(crate) use self::told::{definition, state};
pub(crate) use self::views::{table_of_view, upkeep_of};
use crate::Scope;
use crate::write::builder::Builder;
use crate::write::empty_request;

/// What a derivation's step is made in and of.
struct Work<'a> {
    scope: &'a Scope,
    table: &'a Arc<Table>,
    builder: Builder<'a>,
    /// Up to when the table has followed its sources. `None` if it starts from nothing.
    since: Option<Timestamp>,
    /// What it will say once the step is committed.
    progress: Progress,
}

/// A write that brings the table up to the scope's snapshot, or for embeddings nearer to it, and its staged files.
pub async fn step(scope: &Scope, table: &Arc<Table>) -> Result<(CommitRequest, Staging)> {
    let (standing, mut scope) = (Standing::of(scope, table)?, scope.clone());
    let sources = standing.sources.iter().filter_map(|id| scope.source(id.0).ok());
    let source = format!("derived:{}", Vec::from_iter(sources.map(|source| source.name.as_str())).join(","));
    let settings = Arc::make_mut(&mut scope.settings);
    (settings.source, settings.collector) = (source, title(table));
    match follow(&scope, table, &standing, standing.progress).await {
        Err(cause) if standing.progress.is_some() && may_pass_afresh(table, &cause) => {
            follow(&scope, table, &standing, None).await
        }
        outcome => outcome,
    }
}

/// A sum can overflow on the way to one that does not, and the closures can be too many for one write.
fn may_pass_afresh(table: &Table, cause: &Error) -> bool {
    match (table.derivation(), upkeep_of(table)) {
        (Some(Kind::Embedding(_)), _) | (_, Some(Upkeep::Recomputed)) => false,
        (_, Some(Upkeep::ByGroup)) => cause.is_of_rows(),
        _ => cause.code == Code::Limit,
    }
}

async fn follow(
    scope: &Scope,
    table: &Arc<Table>,
    standing: &Standing,
    from: Option<Progress>,
) -> Result<(CommitRequest, Staging)> {
    let (recipe, commit) = (standing.recipe, scope.branch()?.snapshot.head.0);
    let progress = Progress { recipe, commit, time: scope.now.0, holds_until: None, ..from.unwrap_or_default() };
    let (builder, since) = (Builder::new(scope, table, Vec::new())?, from.map(|from| Timestamp(from.time)));
    let mut work = Work { scope, table, builder, since, progress };
    if from.is_none() && !matches!(table.derivation(), Some(Kind::Embedding(_))) {
        for version in scope.open(table).await?.ids(Window::latest(Period::ALL)).await? {
            work.close(version, Period::ALL)?;
        }
    }
    match table.derivation() {
        Some(Kind::Extractor(extractor)) => work.extract(extractor).await?,
        Some(Kind::Mentions(_)) => work.find_mentions().await?,
        Some(Kind::Embedding(embedding)) => work.embed(embedding).await?,
        Some(Kind::View(_)) => work.follow_view(standing).await?,
        None => refuse!(Internal, "the table is not derived"),
    }
    let (built, mut request) = (work.builder.finish().await?, empty_request(scope)?);
    built.settle(scope, &scope.provisional_stamp(), &mut request).await?;
    request.changes.iter_mut().for_each(|change| change.progress = Some(work.progress));
    request.read.iter_mut().chain(&mut request.written).for_each(|own| own.whole = true);
    // With no keys, these ask only that the definitions still hold.
    request.read.extend(standing.sources.iter().map(|source| Footprint { table: source.0, ..Footprint::default() }));
    Ok((request, built.written.staging))
}

impl Work<'_> {
    fn close(&mut self, version: u64, range: Period) -> Result<()> {
        self.builder.closing.close(version, range).and_then(|_| self.builder.closed(&[]))
    }
}
