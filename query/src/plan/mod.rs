//! Plans queries: the syntax tree is rewritten, DataFusion plans it, and the plan is made to behave as PostgreSQL's.

mod aggregates;
mod amended;
mod beliefs;
mod checked;
mod context;
mod correlations;
mod dependencies;
mod expressions;
mod extremes;
mod fences;
mod float_text;
mod formula;
mod functions;
mod group_keys;
mod growth;
mod json;
mod kernels;
mod lists;
mod materialized;
mod operators;
mod optimizer;
mod output_names;
mod parameters;
mod pipes;
mod provenance;
mod relations;
mod repeats;
mod rewrite;
mod size;
mod slot;
mod spellings;
mod subqueries;
mod times;
mod using;
mod windows;
mod yielding;

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

pub(crate) use aggregates::{float_mean, summand};
use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::format::{ExplainAnalyzeCategories, MetricCategory, MetricType};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::ExprPlanner;
use datafusion::logical_expr::{ExplainOption, Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::planner::{PlannerContext, SqlToRel};
use datafusion::sql::sqlparser::ast;
pub(crate) use expressions::folded;
pub(crate) use extremes::Extreme;
pub(crate) use float_text::FloatText;
pub(crate) use formula::{Formula, fields_read, literal_for, row_schema};
pub(crate) use functions::{ANY_VECTOR, Cast, Constant, on_arrays, own_function, statement_value};
use futures::{StreamExt, stream};
pub(crate) use growth::bound_functions;
pub(crate) use kernels::FOUND_IN;
pub(crate) use optimizer::{optimizer_rules, physical_rules};
pub(crate) use output_names::name_items;
pub use parameters::parameter_types;
pub(crate) use parameters::place_of;
use quire_model::catalog::View;
use quire_model::convert::{Written, text};
use quire_model::names::shown;
use quire_model::{Period, Result, TableId, error, ipc, limits, refuse};
use quire_proto::Right;
pub(crate) use rewrite::{hidden_fields, select, table_named, target_schema};
pub(crate) use slot::Slot;
pub(crate) use spellings::{call, plain_cast, taken};
pub(crate) use subqueries::by_row;
pub(crate) use using::without_merged_tables;

use self::context::Context;
use crate::errors::Refused;
use crate::output::{client_field, client_schema};
use crate::results::Entry;
use crate::running::{execute, execute_query, physical};
use crate::spread::Spread;
use crate::syntax::{Select, stored_query};
use crate::when::When;
use crate::{Rows, Scope};

/// Quire's own planners of expressions, and then DataFusion's.
pub(crate) fn planners(state: &SessionState) -> Vec<Arc<dyn ExprPlanner>> {
    let own: [Arc<dyn ExprPlanner>; 2] = [Arc::new(json::Operators), Arc::new(operators::Arithmetic)];
    own.into_iter().chain(state.expr_planners().iter().cloned()).collect()
}

/// `text` is the whole statement's, by which its result is cached.
pub async fn query(scope: &Scope, select: &Select, text: &str) -> Result<Rows> {
    let entry = Entry::of(scope, text)?.filter(|_| select.sets.is_empty());
    if let Some(entry) = &entry
        && let Some(rows) = entry.rows(scope).await?
    {
        return Ok(rows);
    }
    let (plan, reached) = {
        let planner = Planner::new(scope);
        (planner.select_to_run(select)?, planner.reached.take())
    };
    let keeper = match entry {
        Some(entry) => entry.keeper(scope, &plan, reached).await?,
        None => None,
    };
    let rows = execute_query(scope, settled(scope, &plan).await?.as_ref()).await?;
    let rows = Rows::for_clients(&rows.schema, rows.batches);
    Ok(match keeper {
        Some(keeper) => keeper.keeping(rows),
        None => rows,
    })
}

pub async fn explain(scope: &Scope, select: &Select, analyze: bool, verbose: bool) -> Result<Rows> {
    let mut options = ExplainOption::default().with_verbose(verbose).with_analyze(analyze);
    // Times, bytes, batches and the finer counts follow how rows are stored, and so the hidden ones too.
    if analyze && !scope.is_admin {
        (options.verbose, options.analyze_level) = (false, Some(MetricType::Summary));
        options.analyze_categories = Some(ExplainAnalyzeCategories::Only(vec![MetricCategory::Rows]));
    }
    let mut plan = Planner::new(scope).select_to_run(select)?;
    // An explanation holds the optimizer's errors as text, and so is never tried again.
    if let Some(other) = subqueries::by_row(scope, &plan).refused()?
        && !scope.notes.has_search()
        && scope.engine.state.optimize(&plan).is_err()
    {
        plan = other;
    }
    let plan = LogicalPlanBuilder::from(plan).explain_option_format(options);
    let plan = plan.and_then(LogicalPlanBuilder::build).refused()?;
    let plan = settled(scope, &plan).await?;
    let Rows { schema, mut batches } = execute(scope, &plan).await?;
    if let (LogicalPlan::Explain(explained), Some(_)) = (plan.as_ref(), scope.engine.files.cache.ring())
        && let Ok(local) = physical(scope, &scope.engine.state, &explained.plan).await
        && let Some(spread) = Spread::of(scope, &explained.plan, &local).await?
    {
        let stages = datafusion_distributed::display_plan_ascii(spread.plan.as_ref(), false);
        let row = ["spread_plan", &stages].map(|text| Arc::new(StringArray::from(vec![text])) as ArrayRef);
        batches = batches.chain(stream::iter([ipc::batch(schema.clone(), row.into(), 1)])).boxed();
    }
    Ok(Rows::for_clients(&schema, batches))
}

/// The columns of a query's result, and the types of its parameters as far as the text tells them.
pub fn describe(scope: &Scope, select: &Select, parameters: &[String]) -> Result<(SchemaRef, SchemaRef)> {
    let plan = Planner::new(scope).select(select)?;
    if !parameters.is_empty() {
        select.memo.expect_runs();
    }
    let inferred = plan.get_parameter_types().unwrap_or_default();
    let parameters = parameters.iter().enumerate().map(|(place, name)| {
        let data_type = inferred.get(&format!("${}", place + 1)).cloned().flatten().unwrap_or(DataType::Null);
        client_field(&Field::new(name, data_type, true))
    });
    Ok((client_schema(analyzed(scope, plan)?.schema().fields()), Arc::new(Schema::new(parameters.collect::<Vec<_>>()))))
}

/// Whether any part of any expression passes, in the plan or in its subqueries.
pub(crate) fn has_expression(plan: &LogicalPlan, passes: impl Fn(&Expr) -> bool) -> bool {
    let look = |part: &Expr| Ok(if passes(part) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue });
    let end = plan.apply_with_subqueries(|step| step.apply_expressions(|expr| expr.apply(look)));
    !end.is_ok_and(|end| end != TreeNodeRecursion::Stop)
}

/// The plan with its types settled.
pub(crate) fn analyzed(scope: &Scope, plan: LogicalPlan) -> Result<LogicalPlan> {
    let (state, plan) = (&scope.engine.state, subqueries::by_row(scope, &plan).refused()?.unwrap_or(plan));
    state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {}).refused()
}

/// The value of an expression that reads no row. `what` names it if it holds a subquery.
pub(crate) fn constant(scope: &Scope, written: &ast::Expr, what: &str) -> Result<ArrayRef> {
    let (planner, nothing) = (Planner::new(scope), DFSchema::empty());
    let expression = planner.expression(written.clone(), &nothing)?;
    if has_subquery(&expression) {
        refuse!(NotSupported, "{what} cannot be a subquery; give it as a parameter");
    }
    planner.formula(expression, &nothing)?.evaluate(&ipc::batch(Arc::new(Schema::empty()), Vec::new(), 1)?)
}

/// What the query's calls of `set_config` ask for: each name, any value, and whether that is local.
pub fn settings_of(scope: &Scope, select: &Select) -> Result<Vec<(String, Option<String>, bool)>> {
    let text = |written| Written::new(&constant(scope, written, "a setting")?)?.value(0);
    let asked = select.sets.iter().map(|[name, value, is_local]| {
        let is_local = text(is_local)?.and_then(|word| text::boolean(&word));
        let is_local = is_local.ok_or_else(|| error!(BadParameter, "set_config's last argument is true or false"))?;
        Ok((text(name)?.unwrap_or_default().to_lowercase(), text(value)?, is_local))
    });
    asked.collect()
}

/// The plan's rows, in the engine's own types. But for its searches and embeddings, nothing runs until the stream is read.
pub(crate) async fn run(scope: &Scope, plan: &LogicalPlan) -> Result<Rows> {
    execute(scope, settled(scope, plan).await?.as_ref()).await
}

async fn settled<'a>(scope: &Scope, plan: &'a LogicalPlan) -> Result<Cow<'a, LogicalPlan>> {
    let mut plan = Cow::Borrowed(plan);
    if scope.notes.has_embedding() {
        plan = Cow::Owned(Box::pin(crate::embed::settle(scope, plan.into_owned())).await?);
    }
    if scope.notes.has_search() {
        plan = Cow::Owned(crate::search::settle(scope, plan.into_owned()).await?);
    }
    Ok(plan)
}

pub(crate) struct Planner<'a> {
    scope: &'a Scope,
    /// The tables and views that the text itself names.
    pub named: RefCell<BTreeSet<TableId>>,
    views: RefCell<HashMap<(TableId, When), LogicalPlan>>,
    view_reads: RefCell<Vec<provenance::ViewRead>>,
    /// The times at which the view that is being planned is read.
    view_times: Cell<Option<When>>,
    /// These, and those that its views read.
    pub reached: RefCell<BTreeSet<TableId>>,
    /// The valid time in which a write reads its own table, and the write's command.
    pub target: Option<(Period, Right)>,
    view_depth: Cell<usize>,
    /// Whether every materialized view stands for its query.
    is_of_definitions: bool,
}

impl<'a> Planner<'a> {
    pub fn new(scope: &'a Scope) -> Self {
        let (named, reached, views, view_reads, view_times, view_depth) = Default::default();
        Self {
            scope,
            named,
            reached,
            views,
            view_reads,
            view_times,
            view_depth,
            target: None,
            is_of_definitions: false,
        }
    }

    pub fn of_definitions(scope: &'a Scope) -> Self {
        Self { is_of_definitions: true, ..Self::new(scope) }
    }

    fn select_to_run(&self, select: &Select) -> Result<LogicalPlan> {
        self.with_views(self.select(select)?)
    }

    pub fn select(&self, select: &Select) -> Result<LogicalPlan> {
        let plan = self.unfinished(select.query.clone())?;
        self.finish(if select.with_provenance { self.with_provenance(&plan)? } else { plan })
    }

    pub fn query(&self, query: Box<ast::Query>) -> Result<LogicalPlan> {
        self.finish(self.unfinished(query)?)
    }

    fn unfinished(&self, mut query: Box<ast::Query>) -> Result<LogicalPlan> {
        let context = Context::new(self, rewrite::rewrite(self.scope, &mut query)?);
        let statement = ast::Statement::Query(query);
        let plan = SqlToRel::new(&context).sql_statement_to_plan_with_context(statement, &mut self.parameter_types());
        let plan = plan.refused()?;
        size::check_plan(&plan)?;
        Ok(plan)
    }

    /// Gives the plan its parameters and PostgreSQL's behaviour.
    pub fn finish(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let plan = expressions::conform_plan(self.scope, plan).refused()?;
        size::check_plan(&plan)?;
        Ok(plan)
    }

    fn parameter_types(&self) -> PlannerContext {
        let fields = self.scope.parameters.iter().flat_map(|row| row.schema_ref().fields());
        let typed = fields.map(|field| Some(Arc::new(Field::new("", field.data_type().clone(), true))));
        PlannerContext::new().with_prepare_param_data_types(typed.collect::<Vec<Option<FieldRef>>>())
    }

    /// An expression for a plan that the caller builds, and then finishes.
    pub fn expression(&self, mut expression: ast::Expr, schema: &DFSchema) -> Result<Expr> {
        let context = Context::new(self, rewrite::rewrite(self.scope, &mut expression)?);
        SqlToRel::new(&context).sql_to_expr(expression, schema, &mut self.parameter_types()).refused()
    }

    /// Gives an expression with no subquery its parameters and PostgreSQL's behaviour.
    pub fn conformed(&self, expression: Expr, schema: &DFSchema) -> Result<Expr> {
        Ok(expressions::conform(self.scope, expression, schema).refused()?.data)
    }

    pub fn formula(&self, expression: Expr, schema: &DFSchema) -> Result<Formula> {
        if has_subquery(&expression) {
            refuse!(NotSupported, "a default or a check cannot hold a subquery");
        }
        Formula::new(&self.scope.engine, self.conformed(expression, schema)?, schema)
    }

    /// The view's query, cut down to the columns that it had when it was defined.
    pub fn view(&self, view: &View) -> Result<LogicalPlan> {
        analyzed(self.scope, self.view_rows(view)?)
    }

    /// As [`Planner::view`], before its types are settled.
    pub fn view_rows(&self, view: &View) -> Result<LogicalPlan> {
        self.finish(self.unfinished_view(view, When::default())?)
    }

    fn unfinished_view(&self, view: &View, when: When) -> Result<LogicalPlan> {
        if let Some(plan) = self.views.borrow().get(&(view.id, when)) {
            return Ok(plan.clone());
        }
        if self.view_depth.replace(self.view_depth.get() + 1) >= limits::NESTING {
            refuse!(
                TooComplex,
                "view {} reads itself, or lies under {} other views",
                shown(&view.name),
                limits::NESTING
            );
        }
        let outer_times = self.view_times.replace(Some(when));
        let plan = self.unfinished(stored_query(&view.stored.query)?)?;
        self.view_times.set(outer_times);
        self.view_depth.set(self.view_depth.get() - 1);
        let column = |name: &String| {
            let found = plan.schema().iter().find(|(_, field)| crate::output::shown_name(field.name()) == name);
            let found = found.ok_or_else(|| error!(UnknownField, "field {} does not exist", shown(name)))?;
            Ok(Expr::Column(Column::from(found)).alias(name))
        };
        let columns = view.stored.columns.iter().map(column).collect::<Result<Vec<_>>>()?;
        let plan = LogicalPlanBuilder::from(plan).project(columns).and_then(LogicalPlanBuilder::build).refused()?;
        self.views.borrow_mut().insert((view.id, when), plan.clone());
        Ok(plan)
    }
}

pub(crate) fn has_subquery(expression: &Expr) -> bool {
    let is_subquery = |expr: &Expr| {
        Ok(matches!(expr, Expr::ScalarSubquery(_) | Expr::Exists(_) | Expr::InSubquery(_) | Expr::SetComparison(_)))
    };
    expression.exists(is_subquery).unwrap_or(true)
}
