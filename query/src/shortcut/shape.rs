//! Tells the hot shapes from a query's plan.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    BinaryExpr, Expr, FetchType, Filter, Limit, LogicalPlan, Operator, Sort, SortExpr, ident,
};
use quire_index::text::Analyzer;
use quire_index::vector::Metric;
use quire_model::{Field, FieldId, SystemField, Table, Type};

use crate::Scope;
use crate::output::client_schema;
use crate::plan::{ANY_VECTOR, Cast, Formula, analyzed, has_subquery, place_of};
use crate::scan::Layout;
use crate::search::{Call, Kind, Origin};

/// The name of the column that holds each row's score or distance.
const SCORE: &str = "\u{1f}score";

pub(super) struct Shape {
    pub table: Arc<Table>,
    pub layout: Arc<Layout>,
    pub way: Way,
    /// What is read. After a search the last is the version's id.
    pub read: Arc<[Field]>,
    /// Over what is read, and after a search the score.
    pub outputs: Vec<Formula>,
    pub schema: SchemaRef,
}

pub(super) enum Way {
    Key { index: Option<String>, fields: Vec<Field>, values: Vec<Operand> },
    Search(Box<Search>),
}

pub(super) struct Search {
    pub method: Method,
    /// The field that is searched, and what is sought in it.
    pub field: Expr,
    pub query: Operand,
    pub limit: Operand,
    /// The effort, which may be NULL, if the query says `APPROXIMATE`.
    pub effort: Option<Operand>,
    pub nulls_first: bool,
    /// What orders the rows that tie: places among the fields that are read.
    pub ties: Vec<(usize, SortOptions)>,
}

pub(super) enum Method {
    /// With whether its `MATCHES` takes any term, if it has one.
    Text(Arc<Analyzer>, Option<bool>),
    /// With the sign by which a hit's score becomes the value of the function.
    Vector(Metric, f64, Type),
}

/// A parameter or a literal, and the casts that it goes through.
pub(super) struct Operand {
    pub given: Given,
    pub casts: Vec<Type>,
}

pub(super) enum Given {
    Parameter(usize),
    Literal(ArrayRef),
}

impl Operand {
    pub fn of(expr: &Expr) -> Option<Self> {
        let given = match expr {
            Expr::Literal(value, _) => Given::Literal(value.to_array().ok()?),
            Expr::ScalarFunction(call) => {
                let (cast, [inner]) = (call.func.inner().downcast_ref::<Cast>()?, &call.args[..]) else { return None };
                let mut operand = Self::of(inner)?;
                operand.casts.extend((call.name() != ANY_VECTOR).then(|| cast.to.clone()));
                return Some(operand);
            }
            _ => Given::Parameter(place_of(expr)?),
        };
        Some(Self { given, casts: Vec::new() })
    }
}

/// The steps of a plan that reads one table, with no view or subquery between.
#[derive(Default)]
struct Steps<'a> {
    limit: Option<&'a Limit>,
    sort: Option<&'a Sort>,
    filter: Option<&'a Filter>,
}

impl<'a> Steps<'a> {
    fn of(mut plan: &'a LogicalPlan) -> Option<Self> {
        let mut steps = Self::default();
        loop {
            match (plan, &steps) {
                (LogicalPlan::Projection(_), Self { filter: None, .. }) => {}
                (LogicalPlan::Limit(limit), Self { limit: None, sort: None, filter: None }) if limit.skip.is_none() => {
                    steps.limit = Some(limit);
                }
                (LogicalPlan::Sort(sort), Self { sort: None, filter: None, .. }) => steps.sort = Some(sort),
                (LogicalPlan::Filter(filter), Self { filter: None, .. }) => steps.filter = Some(filter),
                (LogicalPlan::SubqueryAlias(alias), _) if matches!(*alias.input, LogicalPlan::TableScan(_)) => {}
                (LogicalPlan::TableScan(scan), _)
                    if scan.table_name.schema().is_none_or(|schema| schema == "public") =>
                {
                    return Some(steps);
                }
                _ => return None,
            }
            plan = plan.inputs()[0];
        }
    }
}

/// The expression, which is over the plan's outputs, as one over the table's fields.
fn at_table(plan: &LogicalPlan, expr: &Expr) -> Option<Expr> {
    Origin::of(plan, expr.clone()).map(|origin| unnormalize_col(origin.expr.unalias()))
}

impl Shape {
    pub fn of(scope: &Scope, plan: &LogicalPlan) -> Option<Self> {
        let steps = Steps::of(plan)?;
        let columns = Vec::from_iter(plan.schema().columns().into_iter().map(Expr::Column));
        let scan = Origin::of(plan, columns.first()?.clone())?.scan;
        // Whether a view's stored rows are read depends on the caller.
        crate::derive::upkeep_of(&scan.table).is_none().then_some(())?;
        let mut outputs = columns.iter().map(|column| at_table(plan, column)).collect::<Option<Vec<_>>>()?;
        let conditions = steps.filter.iter().flat_map(|filter| {
            split_conjunction(&filter.predicate).into_iter().map(|condition| at_table(&filter.input, condition))
        });
        let (conditions, mut read) = (conditions.collect::<Option<Vec<_>>>()?, Vec::new());
        let mut place_of = |name: &str| {
            let known = read.iter().position(|field: &Field| field.name == name);
            read.extend(scan.layout.fields.iter().find(|field| field.name == name && known.is_none()).cloned());
            known.unwrap_or(read.len().saturating_sub(1))
        };
        let way = match steps.sort {
            None => by_key(&scan.table, &conditions, steps.limit)?,
            Some(sort) => {
                let keys = sort.expr.iter().map(|key| Some((at_table(&sort.input, &key.expr)?, key)));
                let keys = keys.collect::<Option<Vec<_>>>()?;
                let ((score, first), rest) = keys.split_first()?;
                let ties = rest.iter().map(|(field, key)| {
                    let is_ordered = scan.table.declared_type(&field.try_as_col()?.name)?.is_ordered();
                    let options = SortOptions { descending: !key.asc, nulls_first: key.nulls_first };
                    is_ordered.then_some((place_of(&field.try_as_col()?.name), options))
                });
                let search =
                    search(&scan.table, score, first, &conditions, steps.limit?, ties.collect::<Option<_>>()?)?;
                let as_column = |part: Expr| {
                    Ok(if part == *score { Transformed::yes(ident(SCORE)) } else { Transformed::no(part) })
                };
                outputs = outputs
                    .into_iter()
                    .map(|output| Some(output.transform_down(as_column).ok()?.data))
                    .collect::<Option<_>>()?;
                Way::Search(search.into())
            }
        };
        let is_special = |part: &Expr| Ok(matches!(part, Expr::Placeholder(_)) || Call::in_expr(part).is_some());
        if outputs
            .iter()
            .any(|output| output.is_volatile() || has_subquery(output) || output.exists(is_special).unwrap_or(true))
        {
            return None;
        }
        outputs.iter().flat_map(Expr::column_refs).for_each(|column| _ = place_of(&column.name));
        // A mask may give NULL for any field.
        read.iter_mut().for_each(|field| field.not_null = false);
        let mut given = read.clone();
        if let Way::Search(_) = way {
            given.push(Field::new(FieldId(0), SCORE, Type::Float));
            read.push(SystemField::Version.field());
        }
        let outputs = outputs.into_iter().map(|output| Formula::over(&scope.engine, output, &given).ok());
        Some(Self {
            outputs: outputs.collect::<Option<_>>()?,
            schema: client_schema(analyzed(scope, plan.clone()).ok()?.schema().fields()),
            table: scan.table.clone(),
            layout: scan.layout.clone(),
            read: read.into(),
            way,
        })
    }
}

/// The conditions give each field of the key, or of a unique index, one value, and say nothing else.
fn by_key(table: &Table, conditions: &[Expr], limit: Option<&Limit>) -> Option<Way> {
    let keeps_a_row =
        |limit: &Limit| limit.get_fetch_type().is_ok_and(|rows| matches!(rows, FetchType::Literal(None | Some(1..))));
    let value_of = |field: &Field| {
        conditions.iter().filter(|_| field.ty != Type::Float).find_map(|condition| {
            let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return None };
            let (column, value) =
                left.try_as_col().map(|column| (column, right)).or(right.try_as_col().zip(Some(left)))?;
            Operand::of(value).filter(|_| column.name == field.name)
        })
    };
    let mut sets = crate::scan::unique_sets(table).filter(|_| limit.is_none_or(keeps_a_row));
    let (index, fields, values) = sets.find_map(|(index, fields)| {
        let values: Vec<_> = fields.iter().map(value_of).collect::<Option<_>>()?;
        Some((index.cloned(), fields, values))
    })?;
    (values.len() == conditions.len()).then_some(Way::Key { index, fields, values })
}

fn search(
    table: &Table,
    score: &Expr,
    order: &SortExpr,
    conditions: &[Expr],
    limit: &Limit,
    ties: Vec<(usize, SortOptions)>,
) -> Option<Search> {
    let (call, [field, query]) = Call::in_expr(score)? else { return None };
    let ty = table.find(&field.try_as_col()?.name)?.ty.clone();
    let method = match (call.kind, order.asc, conditions) {
        (Kind::Score, false, []) => Method::Text(call.analyzer.clone(), None),
        (Kind::Score, false, [condition]) => match Call::in_expr(condition)? {
            (Call { kind: Kind::Matches { takes_any }, .. }, [own_field, own_query])
                if (own_field, own_query) == (field, query) =>
            {
                Method::Text(call.analyzer.clone(), Some(*takes_any))
            }
            _ => return None,
        },
        (Kind::Distance(metric), true, []) => Method::Vector(metric, -1.0, ty),
        (Kind::Product, false, []) => Method::Vector(Metric::Dot, 1.0, ty),
        _ => return None,
    };
    let rows = limit.fetch.as_deref()?;
    let (limit, effort) = match Call::in_expr(rows) {
        Some((Call { kind: Kind::Approximate, .. }, [rows, effort])) => {
            (Operand::of(rows)?, Some(Operand::of(effort)?))
        }
        _ => (Operand::of(rows)?, None),
    };
    Some(Search {
        method,
        field: field.clone(),
        query: Operand::of(query)?,
        limit,
        effort,
        nulls_first: order.nulls_first,
        ties,
    })
}
