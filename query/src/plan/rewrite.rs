//! Rewrites a syntax tree into one that DataFusion plans as Quire means it.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use arrow::array::AsArray;
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, CastKind, ExcludeSelectItem, Expr, FunctionArg, FunctionArgExpr, FunctionArgumentList,
    FunctionArguments, JoinConstraint, JoinOperator, ObjectName, Query, Select, SelectItem,
    SelectItemQualifiedWildcardKind, SetExpr, TableFactor, TableWithJoins, UnaryOperator, Value, VisitMut, VisitorMut,
    WildcardAdditionalOptions,
};
use quire_model::catalog::Relation;
use quire_model::convert::text;
use quire_model::{Code, Error, Field, Result, SystemField, Type, limits, refuse};

use super::functions::{CAST_PREFIX, exact_decimal};
use super::output_names;
use crate::Scope;
use crate::syntax::{identifier, name_of, name_parts, stored_query};

/// The schema in which a write reads its own table: every fragment from the commit on, with its version's id.
pub(crate) const TARGET_SCHEMA: &str = "\u{1f}target";
const MAX_TABLES_IN_FROM: usize = 64;
/// A write selects every field, and some more.
const MAX_OUTPUTS: usize = 2 * limits::FIELDS;

/// `SELECT items FROM from WHERE condition`.
pub(crate) fn select(items: Vec<SelectItem>, from: Vec<TableWithJoins>, condition: Option<Expr>) -> Result<Box<Query>> {
    let mut query = stored_query("SELECT 1")?;
    if let SetExpr::Select(select) = query.body.as_mut() {
        (select.projection, select.from, select.selection) = (items, from, condition);
    }
    Ok(query)
}

/// The names of the hidden fields that the tree mentions.
pub(crate) fn hidden_fields(node: &mut impl VisitMut) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let _ = ast::visit_expressions_mut(node, |expr| {
        let name = match expr {
            Expr::Identifier(name) => Some(&*name),
            Expr::CompoundIdentifier(path) => path.last(),
            _ => None,
        };
        names.extend(name.map(name_of).filter(|name| Field::is_hidden(name)));
        ControlFlow::<()>::Continue(())
    });
    names
}

/// Returns the hidden fields that tables must show for the tree to be planned.
pub(super) fn rewrite(scope: &Scope, node: &mut impl VisitMut) -> Result<BTreeSet<String>> {
    let mut rewriter = Rewriter { scope, hidden: hidden_fields(node), named_queries: Vec::new() };
    match node.visit(&mut rewriter) {
        ControlFlow::Break(refusal) => Err(refusal),
        ControlFlow::Continue(()) => Ok(rewriter.hidden),
    }
}

struct Rewriter<'a> {
    scope: &'a Scope,
    hidden: BTreeSet<String>,
    /// The names that `WITH` gives, for each query around the one being visited.
    named_queries: Vec<Vec<String>>,
}

fn flow(outcome: Result<()>) -> ControlFlow<Error> {
    outcome.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl VisitorMut for Rewriter<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        let named = query.with.iter().flat_map(|with| &with.cte_tables).map(|named| name_of(&named.alias.name));
        self.named_queries.push(named.collect());
        // Nothing is locked: every statement is serializable as it is.
        query.locks.clear();
        flow(self.body(&mut query.body).map(|()| output_names::name_outputs(query)))
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
        self.named_queries.pop();
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        flow(expression(expr))
    }
}

impl Rewriter<'_> {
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
                    for Source { name, hidden, merged } in &sources {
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
            use JoinOperator::{FullOuter, Inner, Join, Left, LeftOuter, Right, RightOuter};
            let (Join(on) | Inner(on) | Left(on) | LeftOuter(on) | Right(on) | RightOuter(on) | FullOuter(on)) =
                &join.join_operator
            else {
                continue;
            };
            match (on, sources.last_mut()) {
                (JoinConstraint::Using(names), Some(right)) => {
                    right.merged = names.iter().flat_map(name_parts).collect()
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
            TableFactor::Table { name, alias, args, .. } => {
                (alias.as_ref(), if args.is_none() { name_parts(name) } else { Vec::new() })
            }
            TableFactor::Derived { alias, .. }
            | TableFactor::UNNEST { alias, .. }
            | TableFactor::NestedJoin { alias, .. } => (alias.as_ref(), Vec::new()),
            _ => (None, Vec::new()),
        };
        let stored = match path.as_slice() {
            [name] if self.named_queries.iter().flatten().any(|named| named == name) => None,
            [.., schema, _] if schema == "system" => None,
            path => path
                .last()
                .zip(self.scope.branch.as_ref().ok())
                .and_then(|(name, branch)| self.scope.catalog.find(branch.id, name)),
        };
        let hidden = match stored {
            Some(Relation::Table(table)) => {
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

fn call(name: &str, arguments: Vec<Expr>) -> Expr {
    let args = arguments.into_iter().map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))).collect();
    Expr::Function(ast::Function {
        name: vec![identifier(name)].into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses: Vec::new() }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

fn cast(value: Expr, to: &Type) -> Expr {
    call(&format!("{CAST_PREFIX}{to}"), vec![value])
}

fn taken(expr: &mut Expr) -> Expr {
    std::mem::replace(expr, Expr::value(Value::Null))
}

/// `None` for a type such as `interval`, which only an expression can have. Those stay DataFusion's.
fn own_type(written: &ast::DataType) -> Result<Option<Type>> {
    match Type::parse(&written.to_string()) {
        Err(Error { code: Code::NotSupported, .. }) => Ok(None),
        found => found.map(Some),
    }
}

fn expression(expr: &mut Expr) -> Result<()> {
    match expr {
        Expr::Cast { kind: CastKind::Cast | CastKind::DoubleColon, expr: value, data_type, .. } => {
            if let Some(to) = own_type(data_type)? {
                let chars = Type::max_chars(&data_type.to_string());
                *expr = cast(taken(value), &to);
                if let Some(chars) = chars {
                    *expr = call("left", vec![taken(expr), Expr::value(Value::Number(chars.to_string(), false))]);
                }
            }
        }
        Expr::TypedString(typed) => {
            if let Some(to) = own_type(&typed.data_type)? {
                *expr = cast(Expr::Value(typed.value.clone()), &to);
            }
        }
        // A number that neither an int nor a float holds exactly is a decimal.
        Expr::Value(ast::ValueWithSpan { value: Value::Number(digits, _), .. }) => {
            let is_exact = digits.parse::<i64>().is_ok() || digits.bytes().filter(u8::is_ascii_digit).count() <= 15;
            if let (false, Some(to)) = (is_exact, exact_decimal(digits)) {
                *expr = cast(Expr::value(Value::SingleQuotedString(digits.clone())), &to);
            }
        }
        Expr::UnaryOp { op: UnaryOperator::Minus, expr: value } if is_least_integer(value) => {
            *expr = cast(Expr::value(Value::SingleQuotedString(i64::MIN.to_string())), &Type::Int);
        }
        // The library's `->` gives a union of types; PostgreSQL's gives JSON.
        Expr::BinaryOp { left, op: BinaryOperator::Arrow, right } => {
            *expr = cast(call("json_get_json", vec![taken(left), taken(right)]), &Type::Json);
        }
        Expr::BinaryOp { left, op: op @ (BinaryOperator::HashArrow | BinaryOperator::HashLongArrow), right } => {
            let arguments = std::iter::once(taken(left)).chain(json_path(right)?).collect();
            *expr = match op {
                BinaryOperator::HashArrow => cast(call("json_get_json", arguments), &Type::Json),
                _ => call("json_as_text", arguments),
            };
        }
        // To DataFusion `^` is exclusive or.
        Expr::BinaryOp { left, op: BinaryOperator::PGExp, right } => {
            *expr = call("power", vec![cast(taken(left), &Type::Float), cast(taken(right), &Type::Float)]);
        }
        _ => {}
    }
    Ok(())
}

/// The steps of a path such as `'{tags,0}'`. A number steps into an array.
fn json_path(path: &Expr) -> Result<Vec<Expr>> {
    let Expr::Value(ast::ValueWithSpan { value: Value::SingleQuotedString(path), .. }) = path else {
        refuse!(NotSupported, "#> and #>> take a literal path, such as '{{a,0}}'");
    };
    let steps =
        text::column([Some(path.as_str())].into_iter(), &Type::List(Type::String.into()))?.as_list::<i32>().value(0);
    let step = |step: Option<&str>| match step {
        Some(index) if index.parse::<u32>().is_ok() => Value::Number(index.into(), false),
        step => step.map_or(Value::Null, |name| Value::SingleQuotedString(name.into())),
    };
    Ok(steps.as_string::<i32>().iter().map(step).map(Expr::value).collect())
}

/// Whether this is what the digits of the least `int` have become, being one too many without their sign.
fn is_least_integer(value: &Expr) -> bool {
    let digits = Expr::value(Value::SingleQuotedString(i64::MIN.unsigned_abs().to_string()));
    matches!(value, Expr::Function(_)) && *value == cast(digits, &Type::Decimal { precision: 19, scale: 0 })
}
