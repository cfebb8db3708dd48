//! Runs a search over every part of a table, on all cores, and merges what the parts find.

use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::logical_expr::Expr;
use futures::{StreamExt, TryStreamExt, stream};
use quire_index::Hit;
use quire_index::text::{Analyzer, Query, Scorer, Tally};
use quire_index::vector::{Method, Metric, Precision};
use quire_model::Result;
use quire_model::threads::CORES;
use quire_store::{Allowed, TextPiece, Wanted};
use roaring::RoaringTreemap;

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

/// What all the rows that a caller sees of a table hold of one query.
pub(crate) struct Texts {
    pub query: Arc<Query>,
    index: Option<String>,
    pieces: Vec<Arc<TextPiece>>,
    scorer: Arc<Scorer>,
}

impl Texts {
    pub async fn new(scan: &TableScan, text: &Expr, analyzer: &Arc<Analyzer>, query: Query) -> Result<Self> {
        let (index, query) = (scan.text_index_for(text, analyzer), Arc::new(query));
        let (searched, index) = (scan.searched(text, index, true).await?, index.map(|index| index.name.clone()));
        let job = |piece: Allowed| {
            let (searched, analyzer, query) = (searched.clone(), analyzer.clone(), query.clone());
            (piece.count(), async move {
                piece.search_text(&searched, &analyzer, &query).await.map(|piece| (piece.tally(), Arc::new(piece)))
            })
        };
        let (tallies, pieces): (Vec<_>, _) =
            side_by_side(scan.pieces(&searched).await?.into_iter().map(job).collect()).await?.into_iter().unzip();
        Ok(Self { query, index, pieces, scorer: tallies.iter().fold(Tally::default(), Tally::with).scorer().into() })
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
        // Every hit has a term.
        let takes_any =
            takes_any.filter(|takes_any| self.query.has_phrase() || (!takes_any && self.query.terms.len() > 1));
        let job = |piece: &Arc<TextPiece>| {
            let (piece, query, scorer, passing) =
                (piece.clone(), self.query.clone(), self.scorer.clone(), passing.clone());
            (piece.rows.count(), async move {
                let rows = takes_any.map_or_else(|| piece.rows.clone(), |takes_any| piece.matching(&query, takes_any));
                piece.best(&scorer, &among(rows, passing.as_deref()).await?, wanted).await
            })
        };
        Ok(merged(side_by_side(self.pieces.iter().map(job).collect()).await?, wanted))
    }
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
    let job = |piece: Allowed| {
        let (searched, query, passing) = (searched.clone(), query.clone(), passing.clone());
        (piece.count(), async move {
            among(piece, passing.as_deref()).await?.nearest(&searched, metric, &query, wanted, precision).await
        })
    };
    let found = side_by_side(scan.pieces(&searched).await?.into_iter().map(job).collect()).await?;
    let method = match found.iter().filter(|found| found.method == Method::Walk).count() {
        _ if precision == Precision::Exact => "exact scan".into(),
        // The choice follows the share of rows that are hidden.
        _ if !scan.scope.is_admin => "graph walk or exact scan".into(),
        0 => "exact scan".into(),
        walks if walks == found.len() => "graph walk".into(),
        walks => format!("graph walk in {walks} of {} parts, else exact scan", found.len()),
    };
    let (has_nulls, path) =
        (found.iter().any(|found| found.has_nulls), index.map(|index| format!("vector index {index} ({method})")));
    Ok(Nearest { hits: merged(found.into_iter().map(|found| found.hits), wanted), has_nulls, path })
}
