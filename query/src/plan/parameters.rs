//! Tells the types of a statement's parameters from where they stand, for clients that must know before they bind.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::type_coercion::functions::fields_with_udf;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator};
use datafusion::sql::sqlparser::ast::{self, SelectItem, TableFactor, Visit, Visitor};
use quire_model::wire_type::{self, INT8, INTERVAL, TIMESTAMPTZ, VECTOR};
use quire_model::{Table, Type};

use super::{Planner, kernels, select, table_named};
use crate::search::{Call, Kind};
use crate::syntax::{
    Action, Assignments, OnConflict, Parsed, Source, Span, Statement, Write, clauses, name_parts, parameter,
    plain_argument,
};
use crate::{Scope, table_functions};

/// By the numbers of [`wire_type`]. The first place that tells a parameter's type decides it.
struct Types<'a>(Vec<Option<u32>>, &'a Scope);

/// `None` where nothing tells. A statement that cannot be planned tells little, and fails later for its own reason.
pub fn parameter_types(scope: &Scope, parsed: &Parsed) -> Vec<Option<u32>> {
    let mut types = Types(vec![None; parsed.parameters.len()], scope);
    parsed.as_of.iter().for_each(|span| types.of_span(span));
    let query = match &parsed.statement {
        Statement::Query(select) | Statement::Explain { query: select, .. } => {
            select.sets.iter().for_each(|[.., is_local]| types.note(parameter(is_local), Some(wire_type::BOOL)));
            Some(select.query.clone())
        }
        Statement::Fill(fill) => fill.query.clone(),
        Statement::Write(write) => scope.table(&write.table).ok().and_then(|table| types.of_write(table, write)),
        _ => None,
    };
    let _ = query.visit(&mut types);
    let unknown = query.filter(|_| types.0.contains(&None));
    if let Some(plan) = unknown.and_then(|query| Planner::new(scope).unfinished(query).ok()) {
        let _ = plan.apply_with_subqueries(|step| {
            types.of_step(step);
            Ok(TreeNodeRecursion::Continue)
        });
    }
    types.0
}

pub(crate) fn place_of(expr: &Expr) -> Option<usize> {
    let Expr::Placeholder(parameter) = expr else { return None };
    parameter.id[1..].parse::<usize>().ok()?.checked_sub(1)
}

impl Visitor for Types<'_> {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &ast::Expr) -> ControlFlow<()> {
        match expr {
            ast::Expr::Cast { expr, data_type, .. } => {
                // Quire's own reading of the name comes first: every integer is 64 bits.
                let (spelling, own) = (data_type.to_string(), |ty| wire_type::of_type(&ty).0);
                self.note(
                    parameter(expr),
                    Type::parse(&spelling).map(own).ok().or_else(|| wire_type::named(&spelling)),
                );
            }
            ast::Expr::BinaryOp { left, op: ast::BinaryOperator::Custom(word), right } if word == "APPROXIMATE" => {
                [left, right].into_iter().for_each(|number| self.note(parameter(number), Some(INT8)));
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<()> {
        let TableFactor::Table { name, args: Some(given), .. } = table else { return ControlFlow::Continue(()) };
        clauses(given).iter().flatten().for_each(|(_, span)| self.of_span(span));
        let values = given.args.iter().filter_map(plain_argument);
        let texts = Vec::from_iter(
            values
                .clone()
                .map(|value| if let ast::Expr::Value(value) = value { value.clone().into_string() } else { None }),
        );
        let own = table_functions::argument_types(self.1, &name_parts(name).concat(), &texts);
        for (value, ty) in values.zip(own.iter().chain(std::iter::repeat(&Type::Int))) {
            self.note(parameter(value), Some(wire_type::of_type(ty).0));
        }
        ControlFlow::Continue(())
    }
}

impl Types<'_> {
    fn note(&mut self, place: Option<usize>, oid: Option<u32>) {
        if let Some(known) = place.and_then(|place| self.0.get_mut(place)) {
            *known = known.or(oid);
        }
    }

    fn of_span(&mut self, span: &Span) {
        match span {
            Span::AsOf(time) => self.note(parameter(time), Some(TIMESTAMPTZ)),
            Span::AsOfCommit(number) => self.note(parameter(number), Some(INT8)),
            Span::Between(ends) => ends.iter().for_each(|time| self.note(parameter(time), Some(TIMESTAMPTZ))),
            Span::All => {}
        }
    }

    /// Notes the parameters that go straight into a field. Returns a query that holds all the other expressions.
    fn of_write(&mut self, table: &Table, write: &Write) -> Option<Box<ast::Query>> {
        write.portion.iter().for_each(|span| self.of_span(span));
        let alias = write.alias.as_deref().unwrap_or(&write.table);
        let (mut from, mut outputs) = (vec![table_named(&[&write.table], alias)], Vec::new());
        let (mut assigned, mut condition) = (Vec::<(&str, &ast::Expr)>::new(), None);
        let mut changes: Option<&Assignments> = None;
        match &write.action {
            Action::Insert { fields, source, on_conflict } => {
                let all = table.given_fields().map(|field| field.name.as_str());
                let names = Vec::from_iter(fields.iter().map(String::as_str).chain(all.filter(|_| fields.is_empty())));
                match source {
                    Source::Values(rows) => assigned.extend(rows.iter().flat_map(|row| names.iter().copied().zip(row))),
                    Source::Query(query) => {
                        let items = query.body.as_select().into_iter().flat_map(|select| &select.projection);
                        assigned.extend(names.iter().zip(items).filter_map(|(name, item)| match item {
                            SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => {
                                parameter(expr).map(|_| (*name, expr))
                            }
                            _ => None,
                        }));
                        outputs.push(ast::Expr::Exists { subquery: query.clone(), negated: false });
                    }
                }
                if let OnConflict::DoUpdate(_, change) = on_conflict {
                    from.push(table_named(&[&write.table], "excluded"));
                    changes = Some(change);
                }
            }
            Action::Update { change, from: others } => {
                from.extend(others.iter().cloned());
                changes = Some(change);
            }
            Action::Delete { condition: own, using } => {
                from.extend(using.iter().cloned());
                condition = own.as_deref();
            }
            Action::Read { limit, .. } => self.note(parameter(limit), Some(INT8)),
            Action::Answer { offsets, .. } => {
                offsets.iter().for_each(|one| self.note(parameter(one), Some(INT8)));
                outputs.extend(offsets.iter().filter(|offset| matches!(offset, ast::Expr::Cast { .. })).cloned());
            }
            Action::Truncate(_) | Action::Consume(_) => {}
        }
        assigned.extend(changes.iter().flat_map(|change| &change.values).map(|(name, value)| (name.as_str(), value)));
        for (name, value) in assigned {
            self.note(parameter(value), table.declared_type(name).map(|ty| wire_type::of_type(&ty).0));
            let is_plain = matches!(value, ast::Expr::Value(_) | ast::Expr::Identifier(_));
            outputs.extend((!is_plain).then(|| value.clone()));
        }
        outputs.extend(
            write
                .returning
                .iter()
                .flatten()
                .filter_map(|item| match item {
                    SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr.clone()),
                    _ => None,
                })
                .filter(|expr| !matches!(expr, ast::Expr::Identifier(_))),
        );
        let condition = condition.or(changes.and_then(|change| change.condition.as_deref()));
        // In one list, since a query has few outputs and an insert may have many cells.
        let tested = outputs.into_iter().map(|value| ast::Expr::IsNull(ast::Expr::Nested(value.into()).into()));
        let all = ast::Expr::Array(ast::Array { elem: tested.collect(), named: true });
        select(vec![SelectItem::UnnamedExpr(all)], from, condition.cloned()).ok()
    }

    fn of_step(&mut self, step: &LogicalPlan) {
        let schema = merge_schema(&step.inputs());
        for expr in step.expressions() {
            match step {
                LogicalPlan::Limit(_) => self.note(place_of(&expr), Some(INT8)),
                LogicalPlan::Filter(_) => self.note(place_of(&expr), Some(wire_type::BOOL)),
                _ => {}
            }
            let _ = expr.apply(|part| {
                self.of_expr(part, &schema);
                Ok(TreeNodeRecursion::Continue)
            });
        }
    }

    /// Each parameter among the values takes the type of the first other one.
    fn alike<'a>(&mut self, values: impl Iterator<Item = &'a Expr> + Clone, schema: &DFSchema) {
        let oid = values.clone().find_map(|value| oid_of(value, schema));
        values.for_each(|value| self.note(place_of(value), oid));
    }

    fn of_expr(&mut self, expr: &Expr, schema: &DFSchema) {
        match expr {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
                let is_time = |side: &Expr| side.get_type(schema).is_ok_and(|ty| matches!(ty, DataType::Timestamp(..)));
                let sides = [left.as_ref(), right.as_ref()].into_iter();
                match op {
                    Operator::Plus if sides.clone().any(is_time) => {
                        sides.for_each(|side| self.note(place_of(side), Some(INTERVAL)));
                    }
                    Operator::StringConcat => {}
                    _ => self.alike(sides, schema),
                }
            }
            Expr::WindowFunction(call) if ["lag", "lead", "nth_value", "ntile"].contains(&call.fun.name()) => {
                self.note(call.params.args.iter().take(2).next_back().and_then(place_of), Some(INT8));
            }
            Expr::Not(inner) => self.note(place_of(inner), Some(wire_type::BOOL)),
            Expr::Between(test) => self.alike([&*test.expr, &*test.low, &*test.high].into_iter(), schema),
            Expr::InList(test) => self.alike(std::iter::once(&*test.expr).chain(&test.list), schema),
            Expr::InSubquery(test) => {
                self.note(place_of(&test.expr), Some(wire_type::of_column(test.subquery.subquery.schema().field(0)).0));
            }
            Expr::Case(case) => {
                let (whens, thens) = (case.when_then_expr.iter(), case.when_then_expr.iter());
                self.alike(thens.map(|(_, then)| &**then).chain(case.else_expr.as_deref()), schema);
                self.alike(whens.map(|(when, _)| &**when).chain(case.expr.as_deref().or(Some(&TRUE))), schema);
            }
            Expr::ScalarFunction(call) => match (Call::of(call).map(|call| call.kind), call.name(), &call.args[..]) {
                (Some(Kind::Distance(_) | Kind::Product | Kind::Hybrid), _, [.., a, b]) => {
                    [a, b].into_iter().for_each(|vector| self.note(place_of(vector), Some(VECTOR)));
                }
                (None, name, [value, list]) if name == kernels::MEMBER.name => {
                    let known = |side| wire_type::find(oid_of(side, schema)?).map(|(ty, _)| ty);
                    self.note(place_of(list), known(value).map(|ty| ty.list_oid));
                    self.note(place_of(value), known(list).map(|ty| ty.oid));
                }
                (None, name, [_, factor]) if name == kernels::SCALED.name => {
                    self.note(place_of(factor), Some(wire_type::FLOAT8));
                }
                (None, "coalesce" | "nullif" | "greatest" | "least" | "make_array", all) => {
                    self.alike(all.iter(), schema)
                }
                (None, _, given) if given.iter().any(|value| place_of(value).is_some()) => {
                    let null = || Arc::new(Field::new("", DataType::Null, true));
                    let fields = Vec::from_iter(given.iter().map(|value| field_of(value, schema).unwrap_or_else(null)));
                    for (value, taken) in
                        given.iter().zip(fields_with_udf(&fields, call.func.as_ref()).unwrap_or_default())
                    {
                        self.note(
                            place_of(value),
                            (!taken.data_type().is_null()).then(|| wire_type::of_column(&taken).0),
                        );
                    }
                }
                _ => {}
            },
            _ => {}
        }
    }
}

static TRUE: Expr = Expr::Literal(datafusion::common::ScalarValue::Boolean(Some(true)), None);

fn field_of(value: &Expr, schema: &DFSchema) -> Option<FieldRef> {
    let field = value.to_field(schema).ok().filter(|_| place_of(value).is_none())?.1;
    (!field.data_type().is_null()).then_some(field)
}

fn oid_of(value: &Expr, schema: &DFSchema) -> Option<u32> {
    field_of(value, schema).map(|field| wire_type::of_column(&field).0)
}
