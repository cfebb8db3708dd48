//! Answers DataFusion's planner when it asks for a table, a function or a type.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, Result as Planned, TableReference};
use datafusion::config::ConfigOptions;
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, RelationPlanner, TypePlanner};
use datafusion::logical_expr::{
    AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, TableSource, WindowUDF, lit,
};
use datafusion::sql::sqlparser::ast;
use quire_model::catalog::Relation;
use quire_model::names::{shown, suggestion};
use quire_model::{Result, Type, error, refuse};
use quire_proto::Right;

use super::provenance::ViewRead;
use super::relations::Keyed;
use super::rewrite::{Rewritten, TIMED_SCHEMA};
use super::using::Merger;
use super::{Planner, expressions, functions, target_schema};
use crate::errors::carried;
use crate::postgres::{self, Found};
use crate::scan::TableScan;
use crate::syntax::stored_query;
use crate::when::When;
use crate::{system, table_functions};

pub(super) struct Context<'a> {
    planner: &'a Planner<'a>,
    rewritten: Rewritten,
    expr_planners: Vec<Arc<dyn ExprPlanner>>,
    relation_planners: [Arc<dyn RelationPlanner>; 1],
}

impl<'a> Planner<'a> {
    /// A table or a view that the text reads.
    pub fn relation(&self, name: &str) -> Result<&'a Relation> {
        let relation = self.scope.relation(name)?;
        self.reached.borrow_mut().insert(relation.id());
        if self.view_depth.get() == 0 {
            self.named.borrow_mut().insert(relation.id());
        }
        Ok(relation)
    }

    /// The times at which a table with no clause of its own is read.
    pub fn when(&self) -> Result<When> {
        self.view_times.get().map_or_else(|| When::of_statement(self.scope), Ok)
    }
}

impl<'a> Context<'a> {
    pub fn new(planner: &'a Planner<'a>, rewritten: Rewritten) -> Self {
        let merger = Arc::new(Merger::default());
        let expr_planners = [&[merger.clone() as _], &planner.scope.engine.planners[..]].concat();
        Self { planner, rewritten, expr_planners, relation_planners: [merger] }
    }

    fn table(&self, name: &TableReference) -> Result<Arc<dyn TableSource>> {
        let (scope, hidden) = (self.planner.scope, &self.rewritten.hidden);
        scope.notes.reads_relation();
        let written = name.to_vec();
        let timed = name.schema().filter(|schema| *schema == TIMED_SCHEMA);
        let (path, clauses) = match timed.and_then(|_| self.rewritten.timed.get(name.table().parse::<usize>().ok()?)) {
            Some((path, clauses)) => (path.clone(), clauses.as_slice()),
            None => (written.clone(), [].as_slice()),
        };
        if scope.is_of_rule && !clauses.is_empty() {
            refuse!(NotSupported, "a policy or a mask reads tables as they are now, and takes no clause of time");
        }
        let parts: Vec<_> = path.iter().map(String::as_str).collect();
        let parts =
            parts.strip_prefix(&[&*scope.settings.location.database]).filter(|rest| rest.len() == 2).unwrap_or(&parts);
        let is_own = |name| scope.branch.as_ref().is_ok_and(|branch| scope.catalog.find(branch.id, name).is_some());
        let of_postgres = match parts {
            [name] if name.starts_with("pg_") && !is_own(name) => postgres::find(scope, "pg_catalog", name)?,
            [schema @ ("pg_catalog" | "information_schema"), name] => postgres::find(scope, schema, name)?,
            _ => None,
        };
        if of_postgres.is_some() || matches!(parts, ["system", _]) {
            scope.notes.used_the_moment();
            // A time in the settings is not refused, so that a driver can still read the catalogs.
            let follows_as_of = matches!(parts, ["system", "commits" | "dead_letters"]);
            let is_in_timed_view = match self.planner.view_times.get() {
                Some(of_view) => of_view != When::of_statement(scope)?,
                None => false,
            };
            if !clauses.is_empty() || is_in_timed_view || (scope.as_of.is_some() && !follows_as_of) {
                refuse!(NotSupported, "table {} takes no clause of time", shown(&path.join(".")));
            }
        }
        match of_postgres {
            Some(Found::Table(table)) => return Ok(provider_as_source(table)),
            Some(Found::View(query)) => return self.view(&written, self.planner.unfinished(stored_query(query)?)?),
            None => {}
        }
        let name = match parts {
            [name] | ["public", name] => *name,
            ["system", name] => return system::table(scope, name).map(provider_as_source),
            [schema, name]
                if let Some((portion, command)) = self.planner.target
                    && *schema == target_schema(scope) =>
            {
                let scan = TableScan::for_write(scope, scope.table(name)?, hidden, portion, command);
                return Ok(provider_as_source(Arc::new(scan)));
            }
            _ => refuse!(UnknownTable, "table {} does not exist", shown(&path.join("."))),
        };
        let (relation, when) = (self.planner.relation(name)?, self.planner.when()?.with(scope, clauses)?);
        let rights = if let Relation::Table(_) = relation { when.rights() } else { &[Right::Select] };
        scope.require(rights, relation.id(), name)?;
        Ok(match relation {
            Relation::Table(table) => {
                let scan = TableScan::new(scope, table, hidden, when);
                match (scan.unique_places(), provider_as_source(Arc::new(scan))) {
                    (Some(key), scan) => Arc::new(Keyed::new(scan, key)),
                    (None, scan) => scan,
                }
            }
            Relation::View(view) => {
                let plan =
                    match scope.catalog.table_with(scope.branch()?.id, view.id).filter(|_| view.is_materialized()) {
                        Some(table) => {
                            let plan = self.planner.materialized(view, table, hidden, when)?;
                            let (schema, view, table) = (plan.schema().clone(), view.clone(), table.clone());
                            self.planner.view_reads.borrow_mut().push(ViewRead { schema, view, table, when });
                            plan
                        }
                        None => self.planner.unfinished_view(view, when)?,
                    };
                self.view(&written, plan)?
            }
        })
    }

    fn view(&self, written: &[String], plan: LogicalPlan) -> Result<Arc<dyn TableSource>> {
        self.rewritten.size.add_view(written, &plan)?;
        Ok(provider_as_source(Arc::new(ViewTable::new(plan, None))))
    }
}

impl ContextProvider for Context<'_> {
    fn get_table_source(&self, name: TableReference) -> Planned<Arc<dyn TableSource>> {
        self.table(&name).map_err(carried)
    }

    fn get_table_function_source(&self, name: &str, arguments: Vec<Expr>) -> Planned<Arc<dyn TableSource>> {
        let (scope, nothing) = (self.planner.scope, DFSchema::empty());
        let has_parameter = |argument: &Expr| argument.exists(|part| Ok(matches!(part, Expr::Placeholder(_))));
        let have_parameters = arguments.iter().map(has_parameter).collect::<Planned<Vec<_>>>()?;
        let conformed = |argument: Expr| Ok(expressions::conform(scope, argument, &nothing)?.data);
        let arguments = arguments.into_iter().map(conformed).collect::<Planned<Vec<_>>>()?;
        // The parser's name has the quotes that made one word of `graph::reach`.
        let (name, functions) = (name.trim_matches('"'), scope.engine.state.table_functions());
        if scope.is_described {
            scope.notes.calls_table(name, &arguments);
        }
        let value = |(argument, has_parameter): (Expr, bool)| {
            let is_open = scope.is_described && has_parameter;
            match expressions::type_of(&argument, &nothing) {
                number if is_open && (number.is_integer() || number.is_null()) => Ok(lit(1i64)),
                _ => expressions::folded(argument, &nothing),
            }
        };
        let arguments = arguments.into_iter().zip(have_parameters).map(value).collect::<Planned<Vec<_>>>()?;
        if let Some(own) = table_functions::call(self.planner, scope, name, &arguments).map_err(carried)? {
            return Ok(provider_as_source(own));
        }
        let function = functions.get(name).ok_or_else(|| {
            let hint = suggestion(name, functions.keys().map(String::as_str).chain(table_functions::NAMES));
            carried(error!(UnknownFunction, "function {} does not exist{hint}", shown(name)))
        })?;
        function
            .create_table_provider_with_args(TableFunctionArgs::new(&arguments, &scope.engine.state))
            .map(provider_as_source)
    }

    fn create_cte_work_table(&self, name: &str, schema: SchemaRef) -> Planned<Arc<dyn TableSource>> {
        Ok(provider_as_source(Arc::new(CteWorkTable::new(name, schema))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.expr_planners
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        &self.relation_planners
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(OwnTypes))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        functions::named(self.planner.scope, name)
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        self.planner.scope.engine.state.higher_order_functions().get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.planner.scope.engine.state.aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.planner.scope.engine.state.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.planner.scope.engine.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        self.planner.scope.engine.state.scalar_functions().keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        self.planner.scope.engine.state.higher_order_functions().keys().cloned().collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        self.planner.scope.engine.state.aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.planner.scope.engine.state.window_functions().keys().cloned().collect()
    }
}

/// For `TRY_CAST`, which stays DataFusion's.
#[derive(Debug)]
struct OwnTypes;

impl TypePlanner for OwnTypes {
    fn plan_type_field(&self, written: &ast::DataType) -> Planned<Option<FieldRef>> {
        Ok(Type::parse(&written.to_string())
            .ok()
            .map(|ty| Arc::new(arrow::datatypes::Field::new("", ty.arrow(), true))))
    }
}
