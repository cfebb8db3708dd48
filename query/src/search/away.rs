//! Hands a search's indexed pieces to the readers that the ring gives them to.
//!
//! A text search asks twice: for the statistics, and then for the best rows under those of the whole table. A share whose
//! reader fails is searched here.

use std::sync::Arc;

use futures::future::try_join_all;
use quire_index::Hit;
use quire_index::text::{Analyzer, Query, Tally};
use quire_index::vector::{Metric, Precision};
use quire_model::{Field, Result, refuse};
use quire_proto::{SearchClause, SearchReply, SearchRequest, SearchTally};
use quire_store::{Allowed, Searched, Side, Wanted, bitmaps, parcel};
use roaring::RoaringTreemap;

use super::searches::{Found, Pieces, nearest_in};
use crate::spread::Crew;
use crate::{Engine, Scope};

/// The other readers' shares of one search.
#[derive(Default)]
pub(super) struct Away(Vec<SearchRequest>, Option<Arc<Engine>>);

pub(super) fn wanting(wanted: Wanted, passing: Option<&RoaringTreemap>) -> SearchRequest {
    let passing = passing.map(|ids| bitmaps::encode(ids.clone()));
    SearchRequest { passing, count: wanted.count as u64, with_ties: wanted.with_ties, ..SearchRequest::default() }
}

pub(super) fn with_query(query: &Query, tally: Option<&Tally>, request: SearchRequest) -> SearchRequest {
    let clause = |words: &Vec<(usize, u32)>| {
        let (terms, positions) = words.iter().map(|(term, position)| (*term as u32, *position)).unzip();
        SearchClause { terms, positions }
    };
    let (terms, clauses) = (query.terms.clone(), query.clauses.iter().map(clause).collect());
    SearchRequest { terms, clauses, tally: tally.cloned().map(sent), ..request }
}

fn sent(Tally { rows, length, having }: Tally) -> SearchTally {
    SearchTally { rows, length, having }
}

pub(super) fn received(SearchTally { rows, length, having }: SearchTally) -> Tally {
    Tally { rows, length, having }
}

impl From<SearchReply> for Found {
    fn from(SearchReply { ids, scores, has_nulls, walks, scans, .. }: SearchReply) -> Self {
        let hits = ids.into_iter().zip(scores).map(|(id, score)| Hit { id, score }).collect();
        Self { hits, has_nulls, walks, scans }
    }
}

impl Away {
    /// Takes the others' pieces out of the list.
    pub fn take(scope: &Scope, pieces: &mut Vec<Allowed>, searched: &Searched) -> Result<Self> {
        let (Some(Side::Text(field, _) | Side::Vectors(field, _)), Some(crew)) =
            (&searched.side, Crew::for_rows(scope, || pieces.iter().map(Allowed::count).sum()))
        else {
            return Ok(Self::default());
        };
        let homes = pieces.iter().map(|piece| piece.home().filter(|_| piece.has_index(searched)));
        let weights =
            Vec::from_iter(homes.map(|home| home.map_or((None, 0), |(path, rows)| (Some(path), rows.into()))));
        let (places, mut shares) = (crew.places(&weights, crew.readers.len()), vec![Vec::new(); crew.readers.len()]);
        places.into_iter().zip(pieces.drain(..)).for_each(|(place, piece)| shares[place].push(piece));
        *pieces = std::mem::take(&mut shares[0]);
        scope.notes.used(&format!("spread over {} readers", crew.readers.len()));
        let request = |(share, node): (Vec<Allowed>, String)| {
            let parcel = Some(parcel::pack(&share, None)?);
            Ok(SearchRequest { node, parcel, field: Some(field.stored()), ..SearchRequest::default() })
        };
        let requests = shares.into_iter().zip(crew.readers).filter(|(share, _)| !share.is_empty()).map(request);
        Ok(Self(requests.collect::<Result<_>>()?, Some(scope.engine.clone())))
    }

    pub async fn ask(&self, question: impl FnOnce() -> SearchRequest) -> Result<Vec<SearchReply>> {
        let Self(shares, Some(engine)) = self else { return Ok(Vec::new()) };
        let question = question();
        let one = |SearchRequest { node, parcel, field, .. }: SearchRequest| {
            let request = SearchRequest { node, parcel, field, ..question.clone() };
            async move {
                match engine.cluster.readers.search(request.clone()).await {
                    Ok(reply) => Ok(reply),
                    Err(_) => engine.search(request).await,
                }
            }
        };
        Box::pin(try_join_all(Vec::from_iter(shares.iter().cloned().map(one)))).await
    }
}

impl Engine {
    /// Searches one share. Its sender's secret has been checked.
    pub async fn search(&self, request: SearchRequest) -> Result<SearchReply> {
        let pieces = parcel::unpack(request.parcel.unwrap_or_default(), &self.files)?;
        let (field, metric) = (Field::from_stored(&request.field.unwrap_or_default())?, Metric::named(&request.metric));
        let (analyzer, is_embedded) = (Analyzer::of_field(&field.arrow())?, field.embedding.is_some());
        let side =
            metric.map_or_else(|| Side::Text(field.clone(), analyzer.clone()), |by| Side::Vectors(field.clone(), by));
        // Rows are read only if an index proves to be damaged.
        let values = move |rows: arrow::array::RecordBatch| match is_embedded {
            true => refuse!(Unavailable, "an index of an embedded field is damaged; run the search again"),
            false => Ok(rows.column(0).clone()),
        };
        let searched = Arc::new(Searched { inputs: [field].into(), side: Some(side), values: Box::new(values) });
        let wanted = Wanted { count: request.count as usize, with_ties: request.with_ties };
        let passing = request.passing.map(|ids| bitmaps::decode(&ids).map(Arc::new)).transpose()?;
        let Found { hits, has_nulls, walks, scans } = match metric {
            Some(metric) => {
                let effort = Precision::Approximate(request.effort.map(|effort| effort as usize));
                let precision = if request.is_approximate { effort } else { Precision::Exact };
                nearest_in(pieces, &searched, (metric, request.vector.into(), precision), passing, wanted).await?
            }
            None => {
                let words = |SearchClause { terms, positions }| {
                    terms.into_iter().map(|term: u32| term as usize).zip(positions).collect()
                };
                let query = Query { terms: request.terms, clauses: request.clauses.into_iter().map(words).collect() };
                let (pieces, own) = Pieces::find(pieces, &searched, &analyzer, query.into()).await?;
                let Some(tally) = request.tally.map(received) else {
                    return Ok(SearchReply { tally: Some(sent(own)), ..SearchReply::default() });
                };
                let hits = pieces.best(&tally.scorer().into(), passing, request.takes_any, wanted).await?;
                Found { hits, ..Found::default() }
            }
        };
        let (ids, scores) = hits.into_iter().map(|hit| (hit.id, hit.score)).unzip();
        Ok(SearchReply { tally: None, ids, scores, has_nulls, walks, scans })
    }
}
