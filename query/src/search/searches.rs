//! Runs a search over every part of a table, on all cores and perhaps on other readers, and merges what the parts find.

use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::logical_expr::Expr;
use futures::future::try_join;
use futures::{StreamExt, TryStreamExt, stream};
use quire_index::Hit;
use quire_index::text::{Analyzer, Query, Scorer, Tally};
use quire_index::vector::{Method, Metric, Precision};
use quire_model::Result;
use quire_model::threads::CORES;
use quire_proto::SearchRequest;
use quire_store::{Allowed, Searched, TextPiece, Wanted};
use roaring::RoaringTreemap;

use super::away::{self, Away};
use crate::scan::TableScan;

/// Below this many rows in all, a task for each piece costs more than it saves.
const SHARED_FROM_ROWS: u64 = 16 << 10;

/// The outcomes, in order.
pub(crate) async fn side_by_side<T, F>(jobs: Vec<(u64, F)>) -> Result<Vec<T>>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let is_shared = jobs.len() > 1 && jobs.iter().map(|(rows, _)| rows).sum::<u64>() >= SHARED_FROM_ROWS;
    let run = move |(_, job): (u64, F)| async move {
        if is_shared { SpawnedTask::spawn(job).join_unwind().await.map_err(std::io::Error::from)? } else { job.await }
    };
    stream::iter(jobs).map(run).buffered(2 * *CORES).try_collect().await
}

fn merged(lists: impl IntoIterator<Item = Vec<Hit<u64>>>, wanted: Wanted) -> Vec<Hit<u64>> {
    let mut best = wanted.collector();
    lists.into_iter().flatten().for_each(|hit| best.offer(hit.score, hit.id));
    best.finish()
}

async fn among(rows: Allowed, passing: Option<&RoaringTreemap>) -> Result<Allowed> {
    match passing {
        Some(passing) => rows.having_ids(passing).await,
        None => Ok(rows),
    }
}

/// What some rows hold of one query.
pub(super) struct Pieces(Vec<Arc<TextPiece>>, Arc<Query>);

impl Pieces {
    pub async fn find(
        pieces: Vec<Allowed>,
        searched: &Arc<Searched>,
        analyzer: &Arc<Analyzer>,
        query: Arc<Query>,
    ) -> Result<(Self, Tally)> {
        let job = |piece: Allowed| {
            let (searched, analyzer, query) = (searched.clone(), analyzer.clone(), query.clone());
            (piece.count(), async move {
                piece.search_text(&searched, &analyzer, &query).await.map(|piece| (piece.tally(), Arc::new(piece)))
            })
        };
        let (tallies, pieces): (Vec<_>, _) =
            side_by_side(pieces.into_iter().map(job).collect()).await?.into_iter().unzip();
        Ok((Self(pieces, query), tallies.iter().fold(Tally::default(), Tally::with)))
    }

    pub async fn best(
        &self,
        scorer: &Arc<Scorer>,
        passing: Option<Arc<RoaringTreemap>>,
        takes_any: Option<bool>,
        wanted: Wanted,
    ) -> Result<Vec<Hit<u64>>> {
        let Self(pieces, query) = self;
        // Every hit has a term.
        let takes_any = takes_any.filter(|takes_any| query.has_phrase() || (!takes_any && query.terms.len() > 1));
        let job = |piece: &Arc<TextPiece>| {
            let (piece, query, scorer, passing) = (piece.clone(), query.clone(), scorer.clone(), passing.clone());
            (piece.rows.count(), async move {
                let rows = takes_any.map_or_else(|| piece.rows.clone(), |takes_any| piece.matching(&query, takes_any));
                piece.best(&scorer, &among(rows, passing.as_deref()).await?, wanted).await
            })
        };
        Ok(merged(side_by_side(pieces.iter().map(job).collect()).await?, wanted))
    }
}

/// What all the rows that a caller sees of a table hold of one query.
pub(crate) struct Texts {
    pub query: Arc<Query>,
    index: Option<String>,
    here: Pieces,
    away: Away,
    tally: Tally,
    scorer: Arc<Scorer>,
}

impl Texts {
    pub async fn new(scan: &TableScan, text: &Expr, analyzer: &Arc<Analyzer>, query: Query) -> Result<Self> {
        let (index, query) = (scan.text_index_for(text, analyzer), Arc::new(query));
        let (searched, index) = (scan.searched(text, index, true).await?, index.map(|index| index.name.clone()));
        let mut pieces = scan.pieces(&searched).await?;
        let away = Away::take(&scan.scope, &mut pieces, &searched)?;
        let asked = away.ask(|| away::with_query(&query, None, SearchRequest::default()));
        let (others, (here, own)) = try_join(asked, Pieces::find(pieces, &searched, analyzer, query.clone())).await?;
        let tally =
            others.into_iter().flat_map(|reply| reply.tally).fold(own, |all, its| all.with(&away::received(its)));
        Ok(Self { query, index, here, away, scorer: tally.scorer().into(), tally })
    }

    /// How the statistics were found, if by an index.
    pub fn path(&self) -> Option<String> {
        self.index.as_ref().map(|index| format!("text index {index} (BM25)"))
    }

    pub fn path_to_best(&self, count: usize) -> Option<String> {
        self.index.as_ref().map(|_| format!("with block-max top {count}"))
    }

    pub fn scorer(&self) -> &Scorer {
        &self.scorer
    }

    /// The best of the rows that are among `passing`, and that match as `takes_any` says, if it says anything.
    pub async fn best(
        &self,
        passing: Option<Arc<RoaringTreemap>>,
        takes_any: Option<bool>,
        wanted: Wanted,
    ) -> Result<Vec<Hit<u64>>> {
        let question = || SearchRequest { takes_any, ..away::wanting(wanted, passing.as_deref()) };
        let asked = self.away.ask(|| away::with_query(&self.query, Some(&self.tally), question()));
        let (others, own) = try_join(asked, self.here.best(&self.scorer, passing.clone(), takes_any, wanted)).await?;
        Ok(merged(others.into_iter().map(|reply| Found::from(reply).hits).chain([own]), wanted))
    }
}

/// The best of some pieces, and in how many of them a graph was walked or not.
#[derive(Default)]
pub(super) struct Found {
    pub hits: Vec<Hit<u64>>,
    pub has_nulls: bool,
    pub walks: u32,
    pub scans: u32,
}

impl Found {
    fn of_all(each: Vec<Self>, wanted: Wanted) -> Self {
        let [walks, scans] = [each.iter().map(|one| one.walks).sum(), each.iter().map(|one| one.scans).sum()];
        let has_nulls = each.iter().any(|one| one.has_nulls);
        Self { hits: merged(each.into_iter().map(|one| one.hits), wanted), has_nulls, walks, scans }
    }
}

pub(super) async fn nearest_in(
    pieces: Vec<Allowed>,
    searched: &Arc<Searched>,
    (metric, query, precision): (Metric, Arc<[f32]>, Precision),
    passing: Option<Arc<RoaringTreemap>>,
    wanted: Wanted,
) -> Result<Found> {
    let job = |piece: Allowed| {
        let (searched, query, passing) = (searched.clone(), query.clone(), passing.clone());
        (piece.count(), async move {
            let found =
                among(piece, passing.as_deref()).await?.nearest(&searched, metric, &query, wanted, precision).await?;
            let walks = u32::from(found.method == Method::Walk);
            Ok(Found { hits: found.hits, has_nulls: found.has_nulls, walks, scans: 1 - walks })
        })
    };
    Ok(Found::of_all(side_by_side(pieces.into_iter().map(job).collect()).await?, wanted))
}

pub(crate) struct Nearest {
    pub hits: Vec<Hit<u64>>,
    pub has_nulls: bool,
    /// The index and the method.
    pub path: Option<String>,
}

pub(crate) async fn nearest(
    scan: &TableScan,
    vectors: &Expr,
    metric: Metric,
    query: Arc<[f32]>,
    passing: Option<Arc<RoaringTreemap>>,
    wanted: Wanted,
    precision: Precision,
) -> Result<Nearest> {
    let index = scan.index_for(vectors, metric.word());
    let (searched, index) = (scan.searched(vectors, index, false).await?, index.map(|index| &index.name));
    let mut pieces = scan.pieces(&searched).await?;
    let away = Away::take(&scan.scope, &mut pieces, &searched)?;
    let question = || {
        let effort = if let Precision::Approximate(effort) = precision { effort } else { None };
        SearchRequest {
            metric: metric.word().into(),
            vector: query.to_vec(),
            is_approximate: precision != Precision::Exact,
            effort: effort.map(|effort| effort as u64),
            ..away::wanting(wanted, passing.as_deref())
        }
    };
    let own = nearest_in(pieces, &searched, (metric, query.clone(), precision), passing.clone(), wanted);
    let (others, own) = try_join(away.ask(question), own).await?;
    let Found { hits, has_nulls, walks, scans } =
        Found::of_all(others.into_iter().map(Found::from).chain([own]).collect(), wanted);
    let method = match (walks, scans) {
        _ if precision == Precision::Exact => "exact scan".into(),
        // The choice follows the share of rows that are hidden.
        _ if !scan.scope.is_admin => "graph walk or exact scan".into(),
        (0, _) => "exact scan".into(),
        (_, 0) => "graph walk".into(),
        _ => format!("graph walk in {walks} of {} parts, else exact scan", walks + scans),
    };
    Ok(Nearest { hits, has_nulls, path: index.map(|index| format!("vector index {index} ({method})")) })
}
