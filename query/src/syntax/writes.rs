//! Keeps of the parser's writes what Quire runs, and refuses the clauses of other databases.

use datafusion::sql::sqlparser::ast::{
    self, Assignment, AssignmentTarget, ConflictTarget, Expr, FromTable, ObjectName, OnConflictAction, OnInsert, Query,
    SelectItem, SetExpr, TableFactor, TableObject, TableWithJoins, UpdateTableFromKind,
};
use datafusion::sql::sqlparser::parser::Parser;
use quire_model::names::shown;
use quire_model::{Result, refuse};

use super::{
    Action, Assignments, Axis, OnConflict, Source, Statement, Write, clauses, ignored, list, name_of, name_parts,
    next_table, own_table, take,
};

pub(super) fn write(query: Query, upserts: bool) -> Result<Statement> {
    ignored::check_query(&query)?;
    if has_trailing_clauses(&query) {
        refuse!(NotSupported, "a write cannot be sorted, limited or piped");
    }
    Ok(Statement::Write(match (*query.body, query.with) {
        (SetExpr::Insert(ast::Statement::Insert(mut written)), with) => {
            match (written.source.as_mut(), with) {
                (_, None) => {}
                (Some(source), with) if source.with.is_none() => source.with = with,
                _ => refuse!(NotSupported, "an INSERT takes one WITH"),
            }
            insert(written, upserts)?
        }
        (SetExpr::Update(ast::Statement::Update(written)), None) => update(written)?,
        (SetExpr::Delete(ast::Statement::Delete(written)), None) => delete(written)?,
        _ => refuse!(NotSupported, "WITH cannot come before UPDATE or DELETE; put it inside a subquery"),
    }))
}

fn has_trailing_clauses(query: &Query) -> bool {
    query.order_by.is_some()
        || query.limit_clause.is_some()
        || query.fetch.is_some()
        || !query.pipe_operators.is_empty()
}

fn insert(insert: ast::Insert, upserts: bool) -> Result<Write> {
    let is_plain = insert.or.is_none() && !insert.ignore && !insert.overwrite && insert.assignments.is_empty();
    let (TableObject::TableName(table), true, None, None) =
        (&insert.table, is_plain, insert.partitioned, insert.output)
    else {
        refuse!(NotSupported, "this form of INSERT is not supported");
    };
    insert.source.as_deref().map_or(Ok(()), ignored::check_query)?;
    let source = match insert.source {
        None => Source::Values(vec![Vec::new()]),
        Some(query) if query.with.is_some() || has_trailing_clauses(&query) => Source::Query(query),
        Some(query) => match *query.body {
            SetExpr::Values(values) => Source::Values(values.rows.into_iter().map(|row| row.content).collect()),
            _ => Source::Query(query),
        },
    };
    let on_conflict = match (insert.on, upserts) {
        (None, false) => OnConflict::Refuse,
        (None, true) => OnConflict::Replace,
        (Some(OnInsert::OnConflict(clause)), false) => {
            let fields = match clause.conflict_target {
                None => Vec::new(),
                Some(ConflictTarget::Columns(fields)) => fields.iter().map(name_of).collect(),
                Some(ConflictTarget::OnConstraint(_)) => refuse!(NotSupported, "name the fields: ON CONFLICT (a, b)"),
            };
            match clause.action {
                OnConflictAction::DoNothing => OnConflict::DoNothing(fields),
                OnConflictAction::DoUpdate(update) => {
                    OnConflict::DoUpdate(fields, assignments(update.assignments, update.selection)?)
                }
            }
        }
        _ => refuse!(Syntax, "only INSERT takes a conflict clause, and it is ON CONFLICT"),
    };
    let fields = insert.columns.iter().map(field_name).collect::<Result<_>>()?;
    let (alias, action) =
        (insert.table_alias.map(|alias| name_of(&alias.alias)), Action::Insert { fields, source, on_conflict });
    Ok(Write { table: own_table(table)?, alias, action, portion: None, returning: insert.returning })
}

fn field_name(name: &ObjectName) -> Result<String> {
    match name_parts(name).as_slice() {
        [field] => Ok(field.clone()),
        _ => refuse!(UnknownField, "write the field {} without its table", shown(&name.to_string())),
    }
}

fn assignments(written: Vec<Assignment>, condition: Option<Expr>) -> Result<Assignments> {
    let mut values = Vec::new();
    for Assignment { target, value } in written {
        match (target, value) {
            (AssignmentTarget::ColumnName(field), value) => values.push((field_name(&field)?, value)),
            (AssignmentTarget::Tuple(fields), Expr::Tuple(row)) if fields.len() == row.len() => {
                values.extend(fields.iter().map(field_name).collect::<Result<Vec<_>>>()?.into_iter().zip(row));
            }
            _ => refuse!(NotSupported, "SET (a, b) takes a list of as many values"),
        }
    }
    Ok(Assignments { values, condition: condition.map(Box::new) })
}

fn on_table(table: &TableWithJoins, action: Action, returning: Option<Vec<SelectItem>>) -> Result<Write> {
    ignored::check_table(&table.relation)?;
    match &table.relation {
        TableFactor::Table { alias: Some(alias), .. } if !alias.columns.is_empty() => {
            refuse!(Syntax, "syntax error: the alias of a write's table cannot rename its fields")
        }
        TableFactor::Table { name, alias, args, .. } if table.joins.is_empty() => {
            let portion = match args.as_ref().map(clauses).as_ref().map(Option::as_deref) {
                None => None,
                Some(Some([(Axis::Portion, span)])) => Some(Box::new(span.clone())),
                _ => refuse!(
                    Syntax,
                    "the table of a write takes only FOR PORTION OF VALID_TIME; the past that was believed never changes"
                ),
            };
            let alias = alias.as_ref().map(|alias| name_of(&alias.name));
            Ok(Write { table: own_table(name)?, alias, action, portion, returning })
        }
        _ => refuse!(Syntax, "a write names one table; join others with FROM or USING"),
    }
}

fn update(update: ast::Update) -> Result<Write> {
    if update.or.is_some() || update.limit.is_some() || update.output.is_some() || !update.order_by.is_empty() {
        refuse!(NotSupported, "this form of UPDATE is not supported");
    }
    let from = update.from.map(|(UpdateTableFromKind::BeforeSet(from) | UpdateTableFromKind::AfterSet(from))| from);
    let action =
        Action::Update { change: assignments(update.assignments, update.selection)?, from: from.unwrap_or_default() };
    on_table(&update.table, action, update.returning)
}

fn delete(delete: ast::Delete) -> Result<Write> {
    let (FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from)) = &delete.from;
    if from.len() != 1
        || !delete.tables.is_empty()
        || delete.limit.is_some()
        || delete.output.is_some()
        || !delete.order_by.is_empty()
    {
        refuse!(NotSupported, "this form of DELETE is not supported");
    }
    let action = Action::Delete { condition: delete.selection.map(Box::new), using: delete.using.unwrap_or_default() };
    on_table(&from[0], action, delete.returning)
}

pub(super) fn truncate(parser: &mut Parser) -> Result<Statement> {
    take(parser, "TABLE");
    let mut tables = list(parser, next_table)?;
    if take(parser, "RESTART IDENTITY") {
        refuse!(NotSupported, "a serial never hands out a value twice, so RESTART IDENTITY is not supported");
    }
    take(parser, "CONTINUE IDENTITY");
    let _ = take(parser, "CASCADE") || take(parser, "RESTRICT");
    Ok(Statement::Write(Write::of(tables.remove(0), Action::Truncate(tables))))
}
