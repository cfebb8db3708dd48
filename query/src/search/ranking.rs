//! Settles a plan's searches, from its leaves up.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::Int64Type;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Limit, LogicalPlan, LogicalPlanBuilder, Operator, Projection, Sort};
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use quire_index::Hit;
use quire_index::text::Query;
use quire_index::vector::{Metric, Precision, each_vector};
use quire_model::convert::convert;
use quire_model::{Result, Type, error, refuse};
use quire_store::Wanted;
use roaring::RoaringTreemap;

use super::functions::Known;
use super::origin::Origin;
use super::searches::nearest;
use super::{Call, Kind, Texts};
use crate::Scope;
use crate::errors::Refused;
use crate::plan::folded;
use crate::running::execute;

/// Of each of a hybrid search's two lists, unless the limit is higher.
const FUSED_ROWS: usize = 100;
const RANK_OFFSET: f64 = 60.0;
const MAX_EFFORT: i64 = quire_model::limits::EFFORT as i64;

/// What the `LIMIT` above a step asks for.
#[derive(Clone, Copy)]
struct Asked {
    /// With those of the `OFFSET`, and without.
    rows: Option<usize>,
    limit: usize,
    precision: Precision,
    /// Whether no sort or `DISTINCT` lies between, so that the first rows of this step are the ones that are kept.
    is_direct: bool,
}

struct Settler<'a> {
    scope: &'a Scope,
    /// By the scan, the text and the query.
    texts: HashMap<String, Arc<Texts>>,
}

pub(crate) async fn settle(scope: &Scope, plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut settler = Settler { scope, texts: HashMap::new() };
    settler.step(plan, settler.unlimited()).await
}

/// Whether the plan gives the same rows when it is run by itself, and again.
fn stands_alone(plan: &LogicalPlan) -> bool {
    let mut stands = true;
    let check = |step: &LogicalPlan| {
        let is_recursing = matches!(step, LogicalPlan::TableScan(scan) if scan.source.table_type() == datafusion::logical_expr::TableType::Temporary);
        stands &= !is_recursing && !step.expressions().iter().any(Expr::is_volatile);
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(check).is_ok()
        && stands
        && !plan.exists(|step| Ok(step.contains_outer_reference())).unwrap_or(true)
}

/// Of a search that does not say `APPROXIMATE`.
pub(crate) fn precision(scope: &Scope) -> Precision {
    if scope.settings.approximate { Precision::Approximate(scope.settings.effort) } else { Precision::Exact }
}

fn ids(hits: &[Hit<u64>]) -> RoaringTreemap {
    hits.iter().map(|hit| hit.id).collect()
}

impl Settler<'_> {
    fn unlimited(&self) -> Asked {
        Asked { is_direct: false, rows: None, limit: 0, precision: precision(self.scope) }
    }

    fn step(&mut self, plan: LogicalPlan, asked: Asked) -> BoxFuture<'_, Result<LogicalPlan>> {
        let settled = async move {
            let asked = match &plan {
                LogicalPlan::Limit(limit) => self.asked_by(limit).await?,
                LogicalPlan::Projection(_) | LogicalPlan::Sort(_) | LogicalPlan::SubqueryAlias(_) => asked,
                LogicalPlan::Distinct(_) => Asked { is_direct: false, ..asked },
                _ => self.unlimited(),
            };
            let (mut below, mut done) = (Vec::new(), Vec::new());
            let gather = |subquery: &LogicalPlan| {
                below.push((subquery.clone(), self.unlimited()));
                Ok(TreeNodeRecursion::Continue)
            };
            plan.apply_subqueries(gather).refused()?;
            let passed_on = Asked { is_direct: asked.is_direct && !matches!(plan, LogicalPlan::Sort(_)), ..asked };
            below.extend(plan.inputs().into_iter().map(|input| (input.clone(), passed_on)));
            for (plan, asked) in below {
                done.push(self.step(plan, asked).await?);
            }
            let mut done = done.into_iter();
            let mut next = |old| Ok(Transformed::yes(done.next().unwrap_or(old)));
            let mut plan =
                plan.map_subqueries(&mut next).and_then(|plan| plan.data.map_children(&mut next)).refused()?.data;
            let outputs = plan.schema().columns();
            while let Some(call) = plan.expressions().iter().find_map(unsettled_call) {
                plan = self.inform(plan, call, asked).await?;
            }
            let plan = match (plan, asked.rows.filter(|_| asked.is_direct)) {
                (LogicalPlan::Sort(sort), Some(count)) => {
                    LogicalPlan::Sort(self.narrow(sort, count, asked.precision).await?)
                }
                (other, _) => other,
            };
            if plan.schema().fields().len() == outputs.len() {
                return Ok(plan);
            }
            // It has passed on the ids that a hybrid score reads.
            Projection::try_new(outputs.into_iter().map(Expr::Column).collect(), plan.into())
                .map(LogicalPlan::Projection)
                .refused()
        };
        settled.boxed()
    }

    /// The value of an expression that is the same for every row.
    async fn constant(&self, expr: &Expr, ty: Option<&Type>) -> Result<Option<ArrayRef>> {
        if expr.any_column_refs() {
            return Ok(None);
        }
        let value = match expr
            .as_literal()
            .cloned()
            .or_else(|| folded(expr.clone(), &DFSchema::empty()).ok()?.as_literal().cloned())
        {
            Some(value) => value.to_array().refused()?,
            None => {
                let plan = LogicalPlanBuilder::empty(true).project([expr.clone()]).and_then(LogicalPlanBuilder::build);
                let Some(plan) = plan.ok().filter(stands_alone).filter(|_| is_uncorrelated(expr)) else {
                    return Ok(None);
                };
                let rows: Vec<_> = execute(self.scope, &plan).await?.batches.try_collect().await?;
                let Some(row) = rows.iter().find(|rows| rows.num_rows() > 0) else { return Ok(None) };
                row.column(0).clone()
            }
        };
        ty.map_or(Ok(value.clone()), |ty| convert(&value, ty)).map(Some)
    }

    async fn number(&self, expr: &Expr) -> Result<Option<i64>> {
        Ok(self
            .constant(expr, Some(&Type::Int))
            .await?
            .and_then(|value| value.as_primitive::<Int64Type>().iter().next()?))
    }

    async fn asked_by(&self, limit: &Limit) -> Result<Asked> {
        let (mut precision, mut numbers) = (self.unlimited().precision, [None, Some(0)]);
        for (number, expr) in numbers.iter_mut().zip([&limit.fetch, &limit.skip]) {
            let Some(expr) = expr else { continue };
            *number = self.number(expr).await?;
            if let Some((Call { kind: Kind::Approximate, .. }, [_, effort])) = Call::in_expr(expr) {
                let effort = self.number(effort).await?;
                if effort.is_some_and(|effort| !(1..=MAX_EFFORT).contains(&effort)) {
                    refuse!(BadParameter, "EFFORT is from 1 to {MAX_EFFORT}");
                }
                precision = Precision::Approximate(effort.map(|effort| effort as usize).or(self.scope.settings.effort));
            }
        }
        let rows = numbers.into_iter().try_fold(0usize, |sum, number| sum.checked_add(number?.try_into().ok()?));
        let limit = numbers[0].and_then(|limit| limit.try_into().ok()).unwrap_or(0);
        Ok(Asked { is_direct: true, rows: rows.filter(|rows| *rows > 0), limit, precision })
    }

    async fn query_text(&self, call: &Call, query: &Expr) -> Result<Option<Query>> {
        let text = self.constant(query, Some(&Type::String)).await?;
        Ok(text.map(|text| {
            Query::parse(&call.analyzer, text.as_string_view().iter().next().flatten().unwrap_or_default())
        }))
    }

    async fn query_vector(&self, query: &Expr) -> Result<Option<Option<Arc<[f32]>>>> {
        let is_vector = |value: &ArrayRef| value.as_fixed_size_list_opt().is_some();
        Ok(self.constant(query, None).await?.map(|value| {
            Some(&value).filter(|value| is_vector(value)).and_then(|value| each_vector(value).next()?).map(Arc::from)
        }))
    }

    /// The ids of the origin's versions that rows of the plan come of. `None` if that is all of them.
    async fn passing(&self, plan: &LogicalPlan, origin: &Origin) -> Result<Option<Arc<RoaringTreemap>>> {
        if origin.filters.as_ref().is_some_and(Vec::is_empty) {
            return Ok(None);
        }
        let ids = origin
            .with_versions(plan.clone())
            .and_then(|(plan, id)| LogicalPlanBuilder::from(plan).project([id])?.build());
        let (mut batches, mut passing) = (execute(self.scope, &ids.refused()?).await?.batches, RoaringTreemap::new());
        while let Some(batch) = batches.try_next().await? {
            let mut ids =
                Vec::from_iter(batch.column(0).as_primitive::<Int64Type>().iter().flatten().map(|id| id as u64));
            ids.sort_unstable();
            ids.dedup();
            passing |= RoaringTreemap::from_sorted_iter(ids).unwrap_or_default();
        }
        Ok(Some(passing.into()))
    }

    /// Gives one call of a scoring function in this step what it needs to know of its table.
    async fn inform(&mut self, plan: LogicalPlan, written: Expr, asked: Asked) -> Result<LogicalPlan> {
        let Some((call, arguments)) = Call::in_expr(&written) else { return Ok(plan) };
        let origins = plan.inputs().into_iter().enumerate().find_map(|(place, input)| {
            let is_there = arguments[0].column_refs().iter().all(|column| input.schema().has_column(column));
            Some((place, input.clone(), Origin::of(input, arguments[0].clone()).filter(|_| is_there)?))
        });
        let Some((place, mut input, origin)) = origins else {
            refuse!(NotSupported, "a score takes its statistics from a table, so its text must be of one table's row");
        };
        let query = self.query_text(call, &arguments[1]).await?;
        let query = query.ok_or_else(|| {
            error!(NotSupported, "the query of a score is the same for every row, such as a literal or a parameter")
        })?;
        let key = format!("{:?}", (origin.scan.identity(), &origin.expr, &call.analyzer.fingerprint, &query));
        if !self.texts.contains_key(&key) {
            self.texts.insert(key.clone(), Texts::new(&origin.scan, &origin.expr, &call.analyzer, query).await?.into());
        }
        let texts = self.texts[&key].clone();
        let mut paths = Vec::from_iter(texts.path());
        let informed = if call.kind == Kind::Score {
            call.knowing(Known::Texts(texts), arguments.into())
        } else {
            let scores = self.fuse(&input, &origin, &texts, &arguments[2..], asked, &mut paths).await?;
            let version;
            (input, version) = origin.with_versions(input).refused()?;
            call.knowing(Known::Fused(scores), vec![version])
        };
        let input = origin.with_scan(input, |scan| scan.paths.extend(paths)).refused()?;
        replacing(plan, place, input, &written, &informed).refused()
    }

    async fn fuse(
        &self,
        input: &LogicalPlan,
        origin: &Origin,
        texts: &Texts,
        pair: &[Expr],
        asked: Asked,
        paths: &mut Vec<String>,
    ) -> Result<HashMap<u64, f64>> {
        let vectors = Origin::of(input, pair[0].clone()).filter(|vectors| vectors.is_with(origin) && origin.keeps_rows);
        let (Some(vectors), Some(query), true) = (vectors, self.query_vector(&pair[1]).await?, stands_alone(input))
        else {
            refuse!(
                NotSupported,
                "search::hybrid takes a text and a vector of one table's ungrouped rows, and one query for each; its WHERE cannot be random or read an outer query"
            );
        };
        let wanted = Wanted { count: asked.limit.max(FUSED_ROWS), with_ties: false };
        let (passing, mut scores) = (self.passing(input, origin).await?, HashMap::new());
        let mut lists = vec![texts.best(passing.clone(), None, wanted).await?];
        if let Some(query) = query {
            let found =
                nearest(&origin.scan, &vectors.expr, Metric::Cosine, query, passing, wanted, asked.precision).await?;
            paths.extend(found.path);
            lists.push(found.hits);
        }
        for (hit, rank) in lists.iter().flat_map(|hits| hits.iter().zip(1..)) {
            *scores.entry(hit.id).or_default() += 1.0 / (RANK_OFFSET + f64::from(rank));
        }
        Ok(scores)
    }

    /// If the first key of the order is a search, leaves the scan only the rows that can be among the first `count`.
    async fn narrow(&self, sort: Sort, count: usize, precision: Precision) -> Result<Sort> {
        let (Some(first), input) = (sort.expr.first(), sort.input.as_ref()) else { return Ok(sort) };
        let origin =
            Origin::of(input, first.expr.clone()).filter(|origin| origin.is_row_by_row && origin.scan.is_at_one_time());
        let Some(origin) = origin.filter(|_| stands_alone(input)) else { return Ok(sort) };
        let ((key, is_ascending), wanted) =
            (rising(&origin.expr, first.asc), Wanted { count, with_ties: sort.expr.len() > 1 });
        let Some((call, arguments)) = Call::in_expr(key) else { return Ok(sort) };
        let (chosen, path) = match (call.kind, call.known.as_deref(), is_ascending) {
            (_, Some(Known::Fused(scores)), false)
                if scores.len() >= count && self.is_fused_here(&origin, &arguments[0]) =>
            {
                (Some(scores.keys().copied().collect()), None)
            }
            (_, Some(Known::Texts(texts)), false) => {
                let takes_any = self.own_match(&origin, &arguments[0], &texts.query).await?;
                let passing = if takes_any.is_some() { None } else { self.passing(input, &origin).await? };
                let hits = texts.best(passing, takes_any, wanted).await?;
                // Rows with no term score 0, and fill the limit unless they fail the `WHERE`.
                ((hits.len() >= count || takes_any.is_some()).then(|| ids(&hits)), texts.path_to_best(count))
            }
            (kind @ Kind::Distance(_), _, true) | (kind @ Kind::Product, _, false) => {
                let metric = if let Kind::Distance(metric) = kind { metric } else { Metric::Dot };
                let stored = usize::from(arguments[1].any_column_refs());
                if origin.scan.index_for(&arguments[stored], metric.word()).is_none() {
                    return Ok(sort);
                }
                let Some(Some(query)) = self.query_vector(&arguments[1 - stored]).await? else { return Ok(sort) };
                let passing = self.passing(input, &origin).await?;
                // A subtraction can round different distances into a tie, so the next row must be clearly farther.
                let may_round =
                    wanted.with_ties && precision == Precision::Exact && *key != origin.expr.clone().unalias();
                let wanted = Wanted { count: count.saturating_add(may_round.into()), ..wanted };
                let found =
                    nearest(&origin.scan, &arguments[stored], metric, query, passing, wanted, precision).await?;
                let is_close = |kept: f64, next: f64| (kept - next).abs() <= 4.0 * f64::EPSILON * kept.abs().max(1.0);
                if may_round
                    && found.hits.get(count).is_some_and(|next| is_close(found.hits[count - 1].score, next.score))
                {
                    return Ok(sort);
                }
                let needs_nulls = found.has_nulls && (first.nulls_first || found.hits.len() < count);
                ((!needs_nulls).then(|| ids(&found.hits)), found.path)
            }
            _ => return Ok(sort),
        };
        let input = origin.with_scan(input.clone(), |scan| {
            scan.paths.extend(path);
            scan.chosen = chosen.map(Arc::new);
        });
        Ok(Sort { input: input.refused()?.into(), ..sort })
    }

    /// Whether no step between the sort and a hybrid score drops rows that the score has ranked.
    fn is_fused_here(&self, origin: &Origin, version: &Expr) -> bool {
        let is_below = |(_, over): &(Expr, Arc<LogicalPlan>)| {
            version.try_as_col().is_some_and(|id| over.schema().has_column_with_unqualified_name(&id.name))
        };
        origin.filters.as_ref().is_some_and(|filters| filters.iter().all(is_below))
    }

    /// If all that filters the rows is a `MATCHES` of this very text and query, whether it takes any term.
    async fn own_match(&self, origin: &Origin, text: &Expr, query: &Query) -> Result<Option<bool>> {
        let Some([(condition, over)]) = origin.filters.as_deref() else { return Ok(None) };
        let [condition] = split_conjunction(condition)[..] else { return Ok(None) };
        let Some((call @ Call { kind: Kind::Matches { takes_any }, .. }, [own_text, own_query])) =
            Call::in_expr(condition)
        else {
            return Ok(None);
        };
        let is_same = Origin::of(over, own_text.clone()).is_some_and(|own| own.expr == *text)
            && self.query_text(call, own_query).await?.as_ref() == Some(query);
        Ok(is_same.then_some(*takes_any))
    }
}

fn is_uncorrelated(expr: &Expr) -> bool {
    !expr
        .exists(|expr| Ok(matches!(expr, Expr::ScalarSubquery(rows) if !rows.outer_ref_columns.is_empty())))
        .unwrap_or(true)
}

fn unsettled_call(expr: &Expr) -> Option<Expr> {
    let mut found = None;
    let look = |expr: &Expr| {
        if let Some((Call { kind: Kind::Score | Kind::Hybrid, known: None, .. }, _)) = Call::in_expr(expr) {
            found = Some(expr.clone());
        }
        Ok(TreeNodeRecursion::Continue)
    };
    expr.apply(look).ok().and(found)
}

/// What a key such as `1 - distance` is ordered by, and in which direction.
fn rising(key: &Expr, is_ascending: bool) -> (&Expr, bool) {
    match key {
        Expr::Alias(inner) => rising(&inner.expr, is_ascending),
        Expr::Negative(inner) => rising(inner, !is_ascending),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right })
            if left.as_literal().is_some_and(|one| ["1", "1.0"].contains(&one.to_string().as_str())) =>
        {
            rising(right, !is_ascending)
        }
        _ => (key, is_ascending),
    }
}

/// The step with another input in this place and another expression.
fn replacing(
    plan: LogicalPlan,
    place: usize,
    input: LogicalPlan,
    old: &Expr,
    new: &Expr,
) -> datafusion::common::Result<LogicalPlan> {
    let (names, mut places) = (NamePreserver::new(&plan), 0..);
    let plan = plan
        .map_children(|own| Ok(Transformed::yes(if places.next() == Some(place) { input.clone() } else { own })))?
        .data;
    let swap = |expr: Expr| {
        let name = names.save(&expr);
        let swapped = expr.transform_up(|expr| {
            Ok(if expr == *old { Transformed::yes(new.clone()) } else { Transformed::no(expr) })
        })?;
        Ok(swapped.update_data(|expr| name.restore(expr)))
    };
    plan.map_expressions(swap)?.data.recompute_schema()
}
