//! Gives a field in `USING`, or of a natural join, the one value that SQL says.
//!
//! DataFusion keeps both sides' columns. For `*` it takes the one whose table sorts first, though an outer join may
//! have made that NULL, and in a subquery it takes any name of two columns for the outer query's. So the merged field
//! is planned as a column that sorts first and stands first. `*` knows namesakes only as the keys of one join, so they
//! are listed among its keys until the plan is made.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::{
    Column, DFSchema, JoinConstraint, JoinType, Result as Planned, SchemaError, TableReference, not_impl_err,
    schema_err,
};
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::logical_expr::planner::{
    ExprPlanner, PlannedRelation, PlannerResult, RawBinaryExpr, RelationPlanner, RelationPlannerContext,
    RelationPlanning,
};
use datafusion::logical_expr::{Expr, Join, LogicalPlan, LogicalPlanBuilder, Projection, lit};
use datafusion::sql::sqlparser::ast::{
    self, AccessExpr, BinaryOperator, JoinOperator, Select, SelectItem, TableFactor, TableWithJoins, Value, VisitMut,
};
use parking_lot::Mutex;
use quire_model::{Result, error};

use super::expressions::type_of;
use super::rewrite::{MAX_OUTPUTS, select, table_alias};
use super::spellings::taken;
use crate::errors::carried;
use crate::syntax::{name_of, name_parts};

/// Begins the alias of a join that [`Merger`] plans, the table of its merged columns, and the operator on a name.
const MARK: &str = "\u{1f}using";
/// Ends that alias if a `*` reads the join.
const STAR: &str = "*";

pub(super) fn constraint(join: &JoinOperator) -> Option<&ast::JoinConstraint> {
    use JoinOperator::{FullOuter, Inner, Join, Left, LeftOuter, Right, RightOuter};
    match join {
        Join(on) | Inner(on) | Left(on) | LeftOuter(on) | Right(on) | RightOuter(on) | FullOuter(on) => Some(on),
        _ => None,
    }
}

pub(super) fn merges(join: &JoinOperator) -> bool {
    matches!(constraint(join), Some(ast::JoinConstraint::Using(_) | ast::JoinConstraint::Natural))
}

pub(super) fn kind_of(join: &JoinOperator) -> JoinType {
    match join {
        JoinOperator::Left(_) | JoinOperator::LeftOuter(_) => JoinType::Left,
        JoinOperator::Right(_) | JoinOperator::RightOuter(_) => JoinType::Right,
        JoinOperator::FullOuter(_) => JoinType::Full,
        _ => JoinType::Inner,
    }
}

pub(super) fn may_lack_left(join: &JoinOperator) -> bool {
    matches!(kind_of(join), JoinType::Right | JoinType::Full)
}

/// A message of DataFusion's, with each merged field under its bare name.
pub(crate) fn without_merged_tables(text: &str) -> String {
    let mut pieces = text.split(MARK);
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |done, piece| done + piece.split_once('.').map_or(piece, |(_, rest)| rest))
}

pub(super) fn has_wildcard(items: &[SelectItem]) -> bool {
    items.iter().any(|item| matches!(item, SelectItem::Wildcard(_)))
}

/// The merging joins that have been marked in a statement.
#[derive(Default)]
pub(super) struct Marks {
    count: usize,
    names: HashSet<String>,
    /// Whether any name may be that of several columns.
    doubts_all: bool,
}

impl Marks {
    pub fn mark_joins(&mut self, select: &mut Select, is_inner: bool) -> Result<()> {
        self.doubts_all |= is_inner && (select.from.len() > 1 || select.from.iter().any(|from| !from.joins.is_empty()));
        let star = if has_wildcard(&select.projection) { STAR } else { "" };
        for from in std::mem::take(&mut select.from) {
            select.from.push(self.marked(from, star)?);
        }
        Ok(())
    }

    fn marked(&mut self, TableWithJoins { relation, joins }: TableWithJoins, star: &str) -> Result<TableWithJoins> {
        let mut from = TableWithJoins { relation: self.within(relation, star)?, joins: Vec::new() };
        for join in joins {
            let is_merging = merges(&join.join_operator);
            match constraint(&join.join_operator) {
                Some(ast::JoinConstraint::Using(names)) => self.names.extend(names.iter().flat_map(name_parts)),
                _ => self.doubts_all |= is_merging,
            }
            from.joins.push(ast::Join { relation: self.within(join.relation, star)?, ..join });
            if is_merging {
                self.count += 1;
                let alias = Some(table_alias(&format!("{MARK} {}{star}", self.count)));
                let relation = TableFactor::NestedJoin { table_with_joins: from.into(), alias };
                from = TableWithJoins { relation, joins: Vec::new() };
            }
        }
        Ok(from)
    }

    fn within(&mut self, table: TableFactor, star: &str) -> Result<TableFactor> {
        let TableFactor::NestedJoin { table_with_joins: from, alias } = table else { return Ok(table) };
        // An alias hides the sides, as a subquery does.
        if alias.is_some() && from.joins.iter().any(|join| merges(&join.join_operator)) {
            let subquery = select(vec![SelectItem::Wildcard(Default::default())], vec![*from], None)?;
            return Ok(TableFactor::Derived { lateral: false, subquery, alias, sample: None });
        }
        Ok(TableFactor::NestedJoin { table_with_joins: self.marked(*from, star)?.into(), alias })
    }

    /// Puts an operator on each bare name that may be merged or ambiguous, since DataFusion asks [`Merger`] about
    /// operators and not about names. It comes after every other rewrite.
    pub fn mark_names(&self, node: &mut impl VisitMut) {
        if self.count == 0 && !self.doubts_all {
            return;
        }
        let unmark = |part: &mut ast::Expr| {
            if let ast::Expr::BinaryOp { left, op: BinaryOperator::Custom(op), .. } = part
                && op.starts_with(MARK)
            {
                *part = taken(left);
            }
        };
        let _ = ast::visit_expressions_mut(node, |expr| {
            match expr {
                ast::Expr::Identifier(name) if self.doubts_all || self.names.contains(&name_of(name)) => {
                    let op = BinaryOperator::Custom(format!("{MARK}{}", name_of(name)));
                    let right = ast::Expr::value(Value::Null).into();
                    *expr = ast::Expr::BinaryOp { left: taken(expr).into(), op, right };
                }
                // A tuple cannot start with an operator, and is planned as a struct is.
                ast::Expr::Tuple(values) if matches!(values[..], [ast::Expr::BinaryOp { .. }, ..]) => {
                    *expr = ast::Expr::Struct { values: std::mem::take(values), fields: Vec::new() };
                }
                // In `t.list[1]`, these are the parts of one name.
                ast::Expr::CompoundFieldAccess { root, access_chain } => {
                    if let [AccessExpr::Dot(_), ..] = access_chain[..] {
                        unmark(root);
                    }
                    for step in access_chain {
                        if let AccessExpr::Dot(part) = step {
                            unmark(part);
                        }
                    }
                }
                _ => {}
            }
            ControlFlow::<()>::Continue(())
        });
    }
}

/// Plans one statement's marked joins and names. It keeps each set of columns that a join has merged.
#[derive(Debug, Default)]
pub(super) struct Merger(Mutex<Vec<Vec<Column>>>);

impl RelationPlanner for Merger {
    fn plan_relation(&self, table: TableFactor, context: &mut dyn RelationPlannerContext) -> Planned<RelationPlanning> {
        let (from, name) = match table {
            TableFactor::NestedJoin { table_with_joins, alias: Some(alias) } if alias.name.value.starts_with(MARK) => {
                (table_with_joins, alias.name.value)
            }
            other => return Ok(RelationPlanning::Original(other.into())),
        };
        let written = from.joins.last().map(|last| &last.join_operator);
        let is_natural = written.and_then(constraint) == Some(&ast::JoinConstraint::Natural);
        let kind = written.map_or(JoinType::Inner, kind_of);
        let plain = TableFactor::NestedJoin { table_with_joins: from, alias: None };
        let LogicalPlan::Join(mut join) = context.plan(plain)? else {
            return not_impl_err!("USING cannot compare fields of this type; write ON");
        };
        if is_natural && join.on.is_empty() {
            // With no field in common, DataFusion makes even an outer join a cross join.
            let rows = LogicalPlanBuilder::from(join.left).join_on((*join.right).clone(), kind, [lit(true)])?;
            return Ok(RelationPlanning::Planned(PlannedRelation::new(rows.build()?, None).into()));
        }
        if is_natural {
            let left = join.left.schema();
            join.on.sort_by_key(|(key, _)| key.try_as_col().and_then(|key| left.maybe_index_of_column(key)));
            join.on.dedup();
        }
        Ok(RelationPlanning::Planned(PlannedRelation::new(self.merged(join, &name)?, None).into()))
    }
}

impl ExprPlanner for Merger {
    fn plan_binary_op(&self, expr: RawBinaryExpr, schema: &DFSchema) -> Planned<PlannerResult<RawBinaryExpr>> {
        let BinaryOperator::Custom(op) = &expr.op else { return Ok(PlannerResult::Original(expr)) };
        let Some(name) = op.strip_prefix(MARK) else { return Ok(PlannerResult::Original(expr)) };
        let namesakes = schema.columns_with_unqualified_name(name);
        let are_one = |set: &Vec<Column>| namesakes.iter().all(|column| set.contains(column));
        Ok(PlannerResult::Planned(match (&namesakes[..], &expr.left) {
            ([first, _, ..], Expr::Column(_) | Expr::OuterReferenceColumn(..)) if self.0.lock().iter().any(are_one) => {
                Expr::Column(first.clone())
            }
            ([_, _, ..], Expr::OuterReferenceColumn(..)) => {
                return schema_err!(SchemaError::AmbiguousReference { field: Column::from_name(name).into() });
            }
            _ => expr.left,
        }))
    }
}

impl Merger {
    fn merged(&self, mut join: Join, table: &str) -> Planned<LogicalPlan> {
        let (schema, mut outputs, mut names) = (join.schema.clone(), Vec::new(), Vec::new());
        // Where the left side's column serves, a query that groups by its table's key may read that table's fields.
        let mut left_serves = !table.ends_with(STAR) && !matches!(join.join_type, JoinType::Right | JoinType::Full);
        for (left, right) in join.on.clone() {
            let Some(name) = left.try_as_col().map(|key| key.name.clone()) else { continue };
            let own = Column::new(Some(TableReference::bare(table)), &name);
            let mut namesakes = schema.columns_with_unqualified_name(&name);
            join.on.extend(namesakes.iter().map(|namesake| (own.clone().into(), namesake.clone().into())));
            let ty = type_of(&left, &schema);
            let is_widened = (ty.is_numeric() || ty.is_temporal()) && ty != type_of(&right, &schema);
            left_serves &= !is_widened;
            let value = match join.join_type {
                JoinType::Inner | JoinType::Left if !is_widened => left,
                JoinType::Right if !is_widened => right,
                _ => coalesce(vec![left, right]),
            };
            outputs.push(value.alias_qualified(own.relation.clone(), &name));
            names.push(name);
            namesakes.push(own);
            self.0.lock().push(namesakes);
        }
        if left_serves {
            return Ok(LogicalPlan::Join(join));
        }
        if schema.fields().len() > MAX_OUTPUTS {
            return Err(carried(error!(TooManyFields, "a join with USING has over {MAX_OUTPUTS} fields; write ON")));
        }
        let is_replaced = |column: &Column| is_merged(column) && names.contains(&column.name);
        outputs.extend(schema.columns().into_iter().filter(|column| !is_replaced(column)).map(Expr::Column));
        Projection::try_new(outputs, Arc::new(LogicalPlan::Join(join))).map(LogicalPlan::Projection)
    }
}

fn is_merged(column: &Column) -> bool {
    column.relation.as_ref().is_some_and(|table| table.table().starts_with(MARK))
}

/// Leaves a join the keys that it compares.
pub(super) fn conform(mut plan: LogicalPlan) -> LogicalPlan {
    if let LogicalPlan::Join(Join { on, left, join_constraint: JoinConstraint::Using, .. }) = &mut plan {
        on.retain(|(key, _)| key.try_as_col().is_none_or(|key| !is_merged(key) || left.schema().has_column(key)));
    }
    plan
}
