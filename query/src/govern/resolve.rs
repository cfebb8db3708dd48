//! Resolves a rule for one caller: its functions and subqueries become values, and what is left reads only the row.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, Subquery, lit};
use futures::TryStreamExt;
use quire_model::catalog::Catalog;
use quire_model::convert::{convert, is_text};
use quire_model::rules::Rule;
use quire_model::{Code, Error, Field, Result, Table, Type, ipc, refuse};
use quire_store::Condition;

use super::{algebra, over_budget};
use crate::errors::Refused;
use crate::plan::{Formula, Planner, row_schema, run};
use crate::syntax::stored_expression;
use crate::{Branch, Notes, Scope};

/// The scope in which a rule is planned: the caller's name and attributes, an admin's sight, and `main` as it is now.
pub(crate) fn rule_scope(scope: &Scope, main: Branch, notes: Arc<Notes>) -> Scope {
    let mut settings = scope.settings.as_ref().clone();
    (settings.system_time, settings.valid_time) = (None, None);
    Scope {
        now: main.snapshot.now,
        branch: Ok(main),
        settings: settings.into(),
        is_admin: true,
        is_of_rule: true,
        parameters: None,
        as_of: None,
        is_described: false,
        reads: Arc::default(),
        is_in_transaction: false,
        notes,
        ..scope.clone()
    }
}

/// A rule's text as an expression over these fields of the table, and the schema that they make.
pub(crate) fn plan_rule(planner: &Planner, table: &str, fields: &[Field], text: &str) -> Result<(Expr, DFSchema)> {
    let schema = row_schema(Some(table), fields)?;
    let expr = planner.expression(stored_expression(text)?, &schema)?;
    let reads_row = |expr: &Expr| subquery_of(expr).is_some_and(|subquery| !subquery.outer_ref_columns.is_empty());
    if expr.exists(|expr| Ok(reads_row(expr) || matches!(expr, Expr::SetComparison(_)))).refused()? {
        refuse!(NotSupported, "a rule's subquery cannot read the row, or follow ANY or ALL; write field IN (SELECT …)");
    }
    Ok((expr, schema))
}

/// An expression over a rule's fields alone.
pub(super) struct Resolved {
    pub scope: Scope,
    pub expr: Expr,
    pub schema: DFSchema,
}

/// Resolves the rules of one table, within one budget.
pub(super) struct Resolver<'a> {
    pub scope: &'a Scope,
    table: &'a Table,
    main: Option<Branch>,
    notes: Arc<Notes>,
    pub spent: usize,
    /// Whether subqueries are only planned, and stand for a NULL.
    is_trial: bool,
}

impl<'a> Resolver<'a> {
    pub fn new(scope: &'a Scope, table: &'a Table, main: Option<Branch>) -> Self {
        Self { scope, table, main, notes: Arc::default(), spent: 0, is_trial: false }
    }

    /// Whether what it has resolved holds for later statements too.
    pub fn is_lasting(&self) -> bool {
        !self.notes.is_momentary()
    }

    pub fn spend(&mut self, operations: usize) -> Result<()> {
        let budget = self.scope.engine.governance.acl_budget;
        self.spent += operations;
        if self.spent > budget { Err(over_budget(self.table, budget)) } else { Ok(()) }
    }

    /// A policy that fails lets no row through.
    pub async fn condition(&mut self, policy: &Rule) -> Result<Condition> {
        let before = self.spent;
        let Some(resolved) = self.unless_it_fails(policy, &Type::Bool).await? else {
            return Ok(Condition::Any(Vec::new()));
        };
        let condition = algebra::compile(&resolved, &policy.table.fields)?;
        // The values of its subqueries are paid for already.
        self.spend(condition.cost().saturating_sub(self.spent - before))?;
        Ok(condition)
    }

    /// `None` if the rule fails on the caller's values. Why it does is not for the caller to know.
    pub async fn unless_it_fails(&mut self, rule: &Rule, ty: &Type) -> Result<Option<Resolved>> {
        match self.resolve(rule, ty).await {
            Err(fault) if is_of_rule(&fault) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    async fn resolve(&mut self, rule: &Rule, ty: &Type) -> Result<Resolved> {
        let main = self.main.clone().map_or_else(|| self.scope.branch.clone(), Ok)?;
        let catalog = Catalog::new(&quire_proto::Catalog { entries: rule.stored.reads.clone(), ..Default::default() })?;
        let scope = Scope {
            catalog: catalog.into(),
            is_described: self.is_trial,
            ..rule_scope(self.scope, main, self.notes.clone())
        };
        let (expr, schema, subqueries) = {
            let planner = Planner::new(&scope);
            let (expr, schema) = plan_rule(&planner, &rule.table.name, &rule.table.fields, &rule.stored.text)?;
            let subqueries = subqueries(&planner, &expr)?;
            (expr, schema, subqueries)
        };
        let mut answers = HashMap::new();
        for (written, plan) in subqueries {
            answers.insert(written, self.values(&scope, &plan).await?);
        }
        let expr = expr
            .transform_up(|expr| Ok(Transformed::yes(with_values(expr, &answers).map_err(crate::errors::carried)?)));
        let expr = Planner::new(&scope).conformed(expr.refused()?.data, &schema)?;
        if self.is_trial {
            check_types(&expr, &schema, ty)?;
        }
        let expr = crate::plan::folded(expr, &schema).refused()?;
        Ok(Resolved { scope, expr, schema })
    }

    async fn values(&mut self, scope: &Scope, plan: &LogicalPlan) -> Result<Vec<ScalarValue>> {
        let (mut rows, mut values) = (run(scope, plan).await?, Vec::new());
        if self.is_trial {
            return Ok(vec![ScalarValue::try_from(rows.schema.field(0).data_type()).refused()?]);
        }
        while let Some(batch) = rows.batches.try_next().await? {
            self.spend(batch.num_rows())?;
            let batch = ipc::compacted(&batch)?;
            for row in 0..batch.num_rows() {
                values.push(ScalarValue::try_from_array(batch.column(0), row).refused()?);
            }
        }
        Ok(values)
    }
}

/// Whether the fault lies in the rule or its values, and not in the node or a limit.
fn is_of_rule(fault: &Error) -> bool {
    ["0A", "21", "22", "42"].contains(&&fault.code.sqlstate()[..2]) || fault.code == Code::Internal
}

fn subquery_of(expr: &Expr) -> Option<&Subquery> {
    match expr {
        Expr::InSubquery(test) => Some(&test.subquery),
        Expr::Exists(test) => Some(&test.subquery),
        Expr::ScalarSubquery(subquery) => Some(subquery),
        _ => None,
    }
}

/// Each subquery as it was written, and the plan that gives as much of it as is needed.
fn subqueries(planner: &Planner, expr: &Expr) -> Result<Vec<(Subquery, LogicalPlan)>> {
    let (mut found, mut plans) = (Vec::new(), Vec::new());
    let gather = |expr| {
        found.extend(subquery_of(expr).map(|subquery| (expr, subquery)));
        Ok(TreeNodeRecursion::Continue)
    };
    expr.apply(gather).refused()?;
    for (expr, subquery) in found {
        let rows = LogicalPlanBuilder::from(subquery.subquery.as_ref().clone());
        // Each row of a recursion counts against the budget, so one that never ends is refused.
        let recurs = subquery.subquery.exists(|step| Ok(matches!(step, LogicalPlan::RecursiveQuery(_)))).refused()?;
        let rows = match expr {
            Expr::Exists(_) => rows.limit(0, Some(1)).and_then(|rows| rows.project([lit(true)])),
            Expr::InSubquery(_) if !recurs => rows.distinct(),
            _ => Ok(rows),
        };
        plans.push((subquery.clone(), planner.finish(rows.and_then(LogicalPlanBuilder::build).refused()?)?));
    }
    Ok(plans)
}

fn with_values(expr: Expr, answers: &HashMap<Subquery, Vec<ScalarValue>>) -> Result<Expr> {
    let Some(values) = subquery_of(&expr).and_then(|subquery| answers.get(subquery)) else { return Ok(expr) };
    Ok(match (expr, values.as_slice()) {
        (Expr::Exists(test), _) => lit(values.is_empty() == test.negated),
        (Expr::InSubquery(test), []) => lit(test.negated),
        (Expr::InSubquery(test), _) => test.expr.in_list(values.iter().cloned().map(lit).collect(), test.negated),
        (Expr::ScalarSubquery(rows), []) => {
            lit(ScalarValue::try_from(rows.subquery.schema().field(0).data_type()).refused()?)
        }
        (_, [value]) => lit(value.clone()),
        _ => refuse!(Cardinality, "a subquery gave more than one row"),
    })
}

/// DataFusion would cast each row's text to a number, and the rule would then deny by failing.
fn check_types(expr: &Expr, schema: &DFSchema, wanted: &Type) -> Result<()> {
    let type_of = |expr: &Expr| expr.get_type(schema).unwrap_or(DataType::Null);
    let clash = |a: &DataType, b: &DataType| !a.is_null() && !b.is_null() && is_text(a) != is_text(b);
    let compares_unlike = |expr: &Expr| {
        use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
        Ok(match expr {
            Expr::BinaryExpr(both)
                if [Eq, NotEq, Lt, LtEq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom].contains(&both.op) =>
            {
                clash(&type_of(&both.left), &type_of(&both.right))
            }
            Expr::Between(range) => {
                [&range.low, &range.high].iter().any(|end| clash(&type_of(&range.expr), &type_of(end)))
            }
            Expr::InList(within) => within.list.iter().any(|item| clash(&type_of(&within.expr), &type_of(item))),
            _ => false,
        })
    };
    if expr.exists(compares_unlike).refused()? {
        refuse!(UnknownFunction, "it compares text with another type; cast one of the two");
    }
    let given = expr.get_type(schema).refused()?;
    let is_literal = expr.as_literal().is_some() && *wanted != Type::Bool;
    if (clash(&given, &wanted.arrow()) && !is_literal)
        || (*wanted == Type::Bool && !given.is_null() && given != DataType::Boolean)
    {
        let given = Type::of(&arrow::datatypes::Field::new("", given, true))?;
        refuse!(TypeMismatch, "it gives a value of type {given}, where {wanted} is needed");
    }
    Ok(())
}

/// Refuses a rule that could not give a value of the type for any caller.
pub(crate) async fn check_rule(scope: &Scope, main: Branch, rule: &Rule, ty: &Type) -> Result<()> {
    let mut resolver = Resolver { is_trial: true, ..Resolver::new(scope, &rule.table, Some(main)) };
    let Resolved { scope, expr, schema } = resolver.resolve(rule, ty).await?;
    let rows = usize::from(!expr.any_column_refs());
    let nulls = schema.fields().iter().map(|field| new_null_array(field.data_type(), rows)).collect();
    let formula = Formula::new(&scope.engine, expr, &schema)?;
    convert(&formula.evaluate(&ipc::batch(schema.inner().clone(), nulls, rows)?)?, ty).map(drop)
}

/// The formula's values as the type, with NULL for each row on which it fails.
pub(super) fn or_null(formula: &Formula, rows: &RecordBatch, ty: &Type) -> Result<ArrayRef> {
    let count = rows.num_rows();
    match formula.evaluate(rows).and_then(|values| convert(&values, ty)) {
        Err(fault) if fault.code == Code::OutOfMemory => Err(fault),
        Err(_) if count <= 1 => Ok(new_null_array(&ty.arrow(), count)),
        Err(_) => {
            let first = or_null(formula, &rows.slice(0, count / 2), ty)?;
            let second = or_null(formula, &rows.slice(count / 2, count - count / 2), ty)?;
            Ok(arrow::compute::concat(&[&first, &second])?)
        }
        values => values,
    }
}
