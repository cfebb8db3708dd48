//! Rewrites a syntax tree into one that DataFusion plans as Quire means it.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, ExcludeSelectItem, Expr, JoinConstraint, LimitClause, ObjectName, ObjectNamePart, PipeOperator, Query,
    ReplaceSelectElement, Select, SelectItem, SelectItemQualifiedWildcardKind, SetExpr, TableFactor, TableWithJoins,
    Value, VisitMut, VisitorMut, WildcardAdditionalOptions,
};
use quire_model::catalog::Relation;
use quire_model::names::shown;
use quire_model::{Error, Field, Result, SystemField, error, limits, refuse};

use super::spellings::{Copies, respell};
use super::using::{self, constraint};
use super::{functions, group_keys, lists, output_names, pipes, size, windows};
use crate::Scope;
use crate::syntax::{Axis, Span, clauses, identifier, ignored, name_of, name_parts, stored_query};

/// The schema in which a write reads its own table: every fragment in its portion of valid time, with its version's id.
pub(crate) fn target_schema(scope: &Scope) -> String {
    format!("\u{1f}target {:x}", scope.nonce)
}

pub(super) const TIMED_SCHEMA: &str = "\u{1f}timed";
const MAX_TABLES_IN_FROM: usize = 64;
/// A write selects every field, and some more.
pub(super) const MAX_OUTPUTS: usize = 2 * limits::FIELDS;

/// `SELECT items FROM from WHERE condition`.
pub(crate) fn select(items: Vec<SelectItem>, from: Vec<TableWithJoins>, condition: Option<Expr>) -> Result<Box<Query>> {
    let mut query = stored_query("SELECT 1")?;
    if let SetExpr::Select(select) = query.body.as_mut() {
        (select.projection, select.from, select.selection) = (items, from, condition);
    }
    Ok(query)
}

pub(super) fn table_alias(name: &str) -> ast::TableAlias {
    ast::TableAlias { explicit: true, name: identifier(name), columns: Vec::new(), at: None }
}

/// `path AS alias`.
pub(crate) fn table_named(path: &[&str], alias: &str) -> TableWithJoins {
    let relation = TableFactor::Table {
        name: Vec::from_iter(path.iter().map(|name| identifier(name))).into(),
        alias: Some(table_alias(alias)),
        args: None,
        with_hints: Vec::new(),
        version: None,
        with_ordinality: false,
        partitions: Vec::new(),
        json_path: None,
        sample: None,
        index_hints: Vec::new(),
    };
    TableWithJoins { relation, joins: Vec::new() }
}

/// The names of the hidden fields that the tree mentions.
pub(crate) fn hidden_fields(node: &mut impl VisitMut) -> BTreeSet<String> {
    fields_mentioned(node).into_iter().filter(|name| Field::is_hidden(name)).collect()
}

pub(super) fn fields_mentioned(node: &mut impl VisitMut) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let _ = ast::visit_expressions_mut(node, |expr| {
        let name = match expr {
            Expr::Identifier(name) => Some(&*name),
            Expr::CompoundIdentifier(path) => path.last(),
            _ => None,
        };
        names.extend(name.map(name_of));
        ControlFlow::<()>::Continue(())
    });
    names
}

/// The parts of a name, and its clauses of time.
type TimedTable = (Vec<String>, Vec<(Axis, Span)>);

/// What the planner must know of a rewritten tree.
pub(super) struct Rewritten {
    /// The hidden fields that the text mentions. Tables show no others.
    pub hidden: BTreeSet<String>,
    /// The names and clauses of the tables that have clauses of time. Each is now its place here, in [`TIMED_SCHEMA`].
    pub timed: Vec<TimedTable>,
    pub size: size::Size,
}

pub(super) fn rewrite(scope: &Scope, node: &mut impl VisitMut) -> Result<Rewritten> {
    let (timed, named_queries, copies, merges) = Default::default();
    let mentioned = fields_mentioned(node);
    let hidden = mentioned.iter().filter(|name| Field::is_hidden(name)).cloned().collect();
    let mut rewriter = Rewriter { scope, mentioned, hidden, timed, named_queries, copies, steps: 0, merges };
    match node.visit(&mut rewriter) {
        ControlFlow::Break(refusal) => Err(refusal),
        ControlFlow::Continue(()) => {
            let size = size::check_text(node)?;
            rewriter.merges.mark_names(node);
            Ok(Rewritten { hidden: rewriter.hidden, timed: rewriter.timed, size })
        }
    }
}

struct Rewriter<'a> {
    scope: &'a Scope,
    mentioned: BTreeSet<String>,
    hidden: BTreeSet<String>,
    timed: Vec<TimedTable>,
    /// The names that `WITH` gives, for each query around the one being visited.
    named_queries: Vec<Vec<String>>,
    copies: Copies,
    /// How many steps of pipes have been respelt.
    steps: usize,
    merges: using::Marks,
}

pub(super) fn flow(outcome: Result<()>) -> ControlFlow<Error> {
    outcome.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl VisitorMut for Rewriter<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        let named = query.with.iter().flat_map(|with| &with.cte_tables).map(|named| name_of(&named.alias.name));
        self.named_queries.push(named.collect());
        // Nothing is locked: every statement is serializable as it is.
        query.locks.clear();
        flow(ignored::check_query(query))?;
        if let SetExpr::Select(select) = query.body.as_mut() {
            flow(windows::write_out(select, query.order_by.as_mut(), &mut self.copies))?;
        }
        flow(self.pipe(&mut query.pipe_operators))?;
        flow(
            fetch_as_limit(query).and_then(|()| self.body(&mut query.body)).map(|()| output_names::name_outputs(query)),
        )
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        self.named_queries.pop();
        if self.named_queries.is_empty() {
            crate::postgres::show_names(query);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        group_keys::respell(select);
        flow(
            ignored::check_select(select).and_then(|()| self.merges.mark_joins(select, self.named_queries.len() > 1)),
        )?;
        flow(windows::write_out(select, None, &mut self.copies))
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Error> {
        flow(ignored::check_table(table))?;
        crate::postgres::respell_table(table);
        lists::respell_table(table, |name| self.mentioned.contains(name));
        let TableFactor::Table { name, alias, args, .. } = table else { return ControlFlow::Continue(()) };
        let Some(clauses) = args.as_ref().and_then(clauses) else { return ControlFlow::Continue(()) };
        let path = name_parts(name);
        if self.is_named_query(&path) {
            return ControlFlow::Break(error!(
                NotSupported,
                "a WITH query takes no time; give it to the tables inside"
            ));
        }
        alias.get_or_insert_with(|| table_alias(path.last().map_or("", String::as_str)));
        (*name, *args) = (vec![identifier(TIMED_SCHEMA), identifier(&self.timed.len().to_string())].into(), None);
        self.timed.push((path, clauses));
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        if let Expr::Function(call) = expr {
            flow(self.check_call(call))?;
            windows::write_frame(call);
        }
        flow(ignored::check_cast(expr).and_then(|()| respell(expr, &mut self.copies)))
    }
}

impl Rewriter<'_> {
    fn is_named_query(&self, path: &[String]) -> bool {
        matches!(path, [name] if self.named_queries.iter().flatten().any(|named| named == name))
    }

    /// An unknown function is left to the planner, which suggests a known one.
    fn check_call(&self, call: &ast::Function) -> Result<()> {
        let Some(clause) = ignored::clause_over_rows(call) else { return Ok(()) };
        let (name, state) = (name_parts(&call.name).join("."), &self.scope.engine.state);
        let is_of_one_row = functions::named(self.scope, &name).is_some()
            || state.higher_order_functions().contains_key(&name)
            || ["unnest", "unnest_outer"].contains(&name.as_str());
        if is_of_one_row {
            refuse!(WrongKind, "function {} is no aggregate or window function, so it takes no {clause}", shown(&name));
        }
        if ignored::is_distinct(call) && !state.aggregate_functions().contains_key(&name) && call.over.is_some() {
            refuse!(WrongKind, "function {} is no aggregate, so it takes no DISTINCT", shown(&name));
        }
        windows::check_names_none(call)
    }

    fn pipe(&mut self, steps: &mut [PipeOperator]) -> Result<()> {
        let mut qualified = BTreeSet::new();
        for step in steps.iter().filter(|_| !self.hidden.is_empty()) {
            let _ = ast::visit_expressions(step, |expr| {
                if let Expr::CompoundIdentifier(path) = expr
                    && let [.., table, field] = path.as_slice()
                {
                    qualified.insert((name_of(table), name_of(field)));
                }
                ControlFlow::<()>::Continue(())
            });
        }
        for step in steps.iter_mut() {
            self.steps += 1;
            pipes::respell(step, self.steps)?;
            if let PipeOperator::Join(join) = step {
                ignored::check_join(join)?;
                self.hide_from_join(join, &qualified)?;
            }
        }
        pipes::check_merges(steps)
    }

    /// `|> JOIN` passes on every field, so its table is read through a `*`. Of the hidden fields it keeps those in
    /// `USING`, and those that the pipe names with the table, which are in `qualified`.
    fn hide_from_join(&self, join: &mut ast::Join, qualified: &BTreeSet<(String, String)>) -> Result<()> {
        let mut sources = Vec::new();
        self.source(&join.relation, &mut sources)?;
        if sources.iter().all(|source| source.hidden.is_empty()) {
            return Ok(());
        }
        let [Source { name: Some(name), hidden, .. }] = sources.as_slice() else {
            refuse!(NotSupported, "with a system field, |> JOIN takes one table or subquery")
        };
        let merged = match constraint(&join.join_operator) {
            Some(JoinConstraint::Using(names)) => Vec::from_iter(names.iter().flat_map(name_parts)),
            _ => Vec::new(),
        };
        let mut items = vec![SelectItem::Wildcard(Default::default())];
        for field in hidden {
            if merged.contains(field) || qualified.contains(&(name.clone(), field.clone())) {
                items.push(SelectItem::UnnamedExpr(Expr::Identifier(identifier(field))));
            }
        }
        let from = vec![TableWithJoins { relation: join.relation.clone(), joins: Vec::new() }];
        let (subquery, alias) = (select(items, from, None)?, Some(table_alias(name)));
        join.relation = TableFactor::Derived { lateral: false, subquery, alias, sample: None };
        Ok(())
    }

    fn body(&self, body: &mut SetExpr) -> Result<()> {
        match body {
            SetExpr::Select(select) if select.into.is_some() => {
                refuse!(NotSupported, "write CREATE TABLE … AS, not SELECT … INTO")
            }
            SetExpr::Select(select) => {
                if select.flavor == ast::SelectFlavor::FromFirstNoSelect {
                    (select.flavor, select.projection) =
                        (ast::SelectFlavor::Standard, vec![SelectItem::Wildcard(Default::default())]);
                }
                select.projection.iter_mut().try_for_each(respell_wildcard)?;
                self.hide_from_wildcards(select)
            }
            SetExpr::SetOperation { left, right, .. } => self.body(left).and_then(|()| self.body(right)),
            SetExpr::Query(_) | SetExpr::Values(_) => Ok(()),
            _ => refuse!(NotSupported, "a query cannot hold a write"),
        }
    }

    /// DataFusion has no hidden fields, so each `*` is told to leave out those that the text made tables show.
    fn hide_from_wildcards(&self, select: &mut Select) -> Result<()> {
        let mut sources = Vec::new();
        select.from.iter().try_for_each(|from| self.sources(from, &mut sources))?;
        if sources.len() > MAX_TABLES_IN_FROM {
            refuse!(TooComplex, "one FROM joins at most {MAX_TABLES_IN_FROM} tables");
        }
        if select.projection.len() > MAX_OUTPUTS {
            refuse!(TooManyFields, "a query has at most {MAX_OUTPUTS} outputs");
        }
        if sources.iter().all(|source| source.hidden.is_empty()) {
            return Ok(());
        }
        let mut items = Vec::new();
        for item in std::mem::take(&mut select.projection) {
            match item {
                SelectItem::Wildcard(options) if sources.len() == 1 => {
                    items.push(SelectItem::Wildcard(without(options, &sources[0].hidden)))
                }
                SelectItem::Wildcard(options) => {
                    for Source { name, hidden, merged, may_lack_left } in &sources {
                        if *may_lack_left {
                            refuse!(
                                NotSupported,
                                "with * and a system field, a right or full join takes ON, not USING"
                            );
                        }
                        let Some(name) = name else {
                            refuse!(NotSupported, "with * and a system field, each subquery in FROM needs an alias")
                        };
                        let name = SelectItemQualifiedWildcardKind::ObjectName(vec![identifier(name)].into());
                        items.push(SelectItem::QualifiedWildcard(
                            name,
                            without(without(options.clone(), hidden), merged),
                        ));
                    }
                }
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
                    let source = sources.iter().find(|source| source.name == name_parts(&name).pop());
                    let options = without(options, source.map_or(&[], |source| &source.hidden));
                    items.push(SelectItem::QualifiedWildcard(
                        SelectItemQualifiedWildcardKind::ObjectName(name),
                        options,
                    ));
                }
                other => items.push(other),
            }
        }
        select.projection = items;
        Ok(())
    }

    fn sources(&self, from: &TableWithJoins, sources: &mut Vec<Source>) -> Result<()> {
        self.source(&from.relation, sources)?;
        for join in &from.joins {
            self.source(&join.relation, sources)?;
            let Some(on) = constraint(&join.join_operator) else { continue };
            match (on, sources.last_mut()) {
                (JoinConstraint::Using(names), Some(right)) => {
                    right.merged = names.iter().flat_map(name_parts).collect();
                    right.may_lack_left |= using::may_lack_left(&join.join_operator);
                }
                (JoinConstraint::Natural, _) if !self.hidden.is_empty() => {
                    refuse!(NotSupported, "with a system field, write USING and not NATURAL")
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn source(&self, table: &TableFactor, sources: &mut Vec<Source>) -> Result<()> {
        let (alias, path) = match table {
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                return self.sources(table_with_joins, sources);
            }
            TableFactor::Table { name, alias, args, .. } => (
                alias.as_ref(),
                if args.as_ref().is_none_or(|args| clauses(args).is_some()) { name_parts(name) } else { Vec::new() },
            ),
            TableFactor::Derived { alias, .. }
            | TableFactor::UNNEST { alias, .. }
            | TableFactor::NestedJoin { alias, .. } => (alias.as_ref(), Vec::new()),
            _ => (None, Vec::new()),
        };
        let stored = match path.as_slice() {
            path if self.is_named_query(path) => None,
            [.., schema, _] if schema == "system" => None,
            path => path
                .last()
                .zip(self.scope.branch.as_ref().ok())
                .and_then(|(name, branch)| self.scope.catalog.find(branch.id, name)),
        };
        let branch = self.scope.branch.as_ref().map(|branch| branch.id).unwrap_or_default();
        let table = match stored {
            Some(Relation::Table(table)) => Some(table),
            Some(Relation::View(view)) => {
                view.stored.table.as_ref().and(self.scope.catalog.table_with(branch, view.id))
            }
            None => None,
        };
        let hidden = match table {
            Some(table) => {
                let is_shown = |name: &&String| {
                    table.find(name).is_some()
                        || SystemField::named(name).is_some_and(|field| field != SystemField::Version)
                };
                self.hidden.iter().filter(is_shown).cloned().collect()
            }
            _ => Vec::new(),
        };
        sources.push(Source {
            name: alias.map(|alias| name_of(&alias.name)).or(path.last().cloned()),
            hidden,
            merged: Vec::new(),
            may_lack_left: false,
        });
        Ok(())
    }
}

/// One table of a `FROM`.
struct Source {
    name: Option<String>,
    hidden: Vec<String>,
    /// The fields that `USING` shows once, on the left.
    merged: Vec<String>,
    /// Whether those may be NULL there, for a row of this table that has no match.
    may_lack_left: bool,
}

/// Folds the names after a `*`, which DataFusion takes as written, and sees that each replacement has its field.
pub(super) fn respell_wildcard(item: &mut SelectItem) -> Result<()> {
    let (table, options) = match item {
        SelectItem::Wildcard(options) => (Vec::new(), options),
        SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
            (name_parts(name), options)
        }
        _ => return Ok(()),
    };
    let excluded = match &mut options.opt_exclude {
        Some(ExcludeSelectItem::Single(name)) => std::slice::from_mut(name),
        Some(ExcludeSelectItem::Multiple(names)) => names.as_mut_slice(),
        None => Default::default(),
    };
    let excluded = excluded.iter_mut().flat_map(|name| &mut name.0).filter_map(|part| match part {
        ObjectNamePart::Identifier(name) => Some(name),
        ObjectNamePart::Function(_) => None,
    });
    let excepted = options.opt_except.iter_mut();
    let excepted =
        excepted.flat_map(|names| std::iter::once(&mut names.first_element).chain(&mut names.additional_elements));
    let mut seen = BTreeSet::new();
    for name in excluded.chain(excepted) {
        *name = identifier(&name_of(name));
        seen.insert(name.value.clone());
    }
    let Some(replace) = &mut options.opt_replace else { return Ok(()) };
    for mut element in std::mem::take(&mut replace.items) {
        let name = name_of(&element.column_name);
        if !seen.insert(name.clone()) {
            refuse!(DuplicateField, "field {} is set twice, or both set and left out", shown(&name));
        }
        element.column_name = identifier(&name);
        // DataFusion takes a field's first replacement, and passes over one for a field that is not there. The second
        // reads the field, so that an unknown or ambiguous name is refused.
        let expr = if table.is_empty() {
            Expr::Identifier(identifier(&name))
        } else {
            Expr::CompoundIdentifier(table.iter().chain([&name]).map(|part| identifier(part)).collect())
        };
        let reading = ReplaceSelectElement { expr, column_name: identifier(&name), as_keyword: true };
        replace.items.extend([element, Box::new(reading)]);
    }
    Ok(())
}

fn without(mut options: WildcardAdditionalOptions, names: &[String]) -> WildcardAdditionalOptions {
    let mut excluded = match options.opt_exclude.take() {
        Some(ExcludeSelectItem::Single(name)) => vec![name],
        Some(ExcludeSelectItem::Multiple(names)) => names,
        None => Vec::new(),
    };
    excluded.extend(names.iter().map(|name| ObjectName::from(vec![identifier(name)])));
    options.opt_exclude = (!excluded.is_empty()).then_some(ExcludeSelectItem::Multiple(excluded));
    options
}

fn fetch_as_limit(query: &mut Query) -> Result<()> {
    let Some(fetch) = query.fetch.take() else { return Ok(()) };
    let none = LimitClause::LimitOffset { limit: None, offset: None, limit_by: Vec::new() };
    match query.limit_clause.get_or_insert(none) {
        LimitClause::LimitOffset { limit: limit @ None, .. } if !fetch.with_ties && !fetch.percent => {
            *limit = Some(fetch.quantity.unwrap_or(Expr::value(Value::Number("1".into(), false))));
            Ok(())
        }
        _ => refuse!(NotSupported, "FETCH takes a number of rows, with no LIMIT, PERCENT or WITH TIES"),
    }
}
