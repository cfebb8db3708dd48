//! What a write needs of its caller: grants, and new rows that the caller's own rules let through.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use datafusion::sql::sqlparser::ast::{Expr, visit_expressions};
use quire_model::names::shown;
use quire_model::settings::{CLASSIFICATIONS, level};
use quire_model::{Field, Result, SystemField, Table, error, refuse};
use quire_proto::Right;
use quire_store::Permit;

use crate::Scope;
use crate::syntax::{Action, OnConflict, Write, name_of};

/// The commands that an insert is.
pub(super) fn of_insert(on_conflict: &OnConflict) -> Vec<Right> {
    match on_conflict {
        OnConflict::Refuse | OnConflict::DoNothing(_) => vec![Right::Insert],
        OnConflict::Replace | OnConflict::ReplaceUntilNext => vec![Right::Insert, Right::Update],
        OnConflict::DoUpdate(..) => vec![Right::Insert, Right::Update, Right::Select],
    }
}

pub(crate) fn check_own_rows(table: &Table) -> Result<()> {
    if table.derivation.is_some() {
        refuse!(
            WrongKind,
            "{} is derived data, which is read-only; change the table that it comes of",
            shown(&table.name)
        );
    }
    Ok(())
}

/// A topic's messages are never replaced, and none is skipped after it has got its offset.
pub(super) fn check_appends(table: &Table, on_conflict: &OnConflict) -> Result<()> {
    if table.topic.is_some() && !matches!(on_conflict, OnConflict::Refuse) {
        refuse!(WrongKind, "{} is a topic, which is append-only: it takes a plain INSERT", shown(&table.name));
    }
    check_own_rows(table)
}

/// Checks the grants. As in PostgreSQL, a write that reads its table's fields needs `SELECT`; returns whether it does.
pub(super) fn require(scope: &Scope, table: &Table, write: &Write) -> Result<bool> {
    match &write.action {
        Action::Read { .. } | Action::Answer { .. } => drop(scope.catalog.topic(scope.branch()?.id, &table.name)?),
        Action::Insert { on_conflict, .. } => check_appends(table, on_conflict)?,
        _ => check_appends(table, &OnConflict::Replace)?,
    }
    if scope.is_admin {
        return Ok(false);
    }
    let (mut rights, mut reads, mut is_past) = (Vec::new(), write.returning.is_some(), write.portion.is_some());
    match &write.action {
        Action::Insert { fields, on_conflict, .. } => {
            rights = of_insert(on_conflict);
            let updates = matches!(on_conflict, OnConflict::DoUpdate(..));
            // What `UNTIL NEXT` returns ends where a stored version begins.
            is_past = (updates || matches!(on_conflict, OnConflict::ReplaceUntilNext))
                && fields.iter().any(|name| name == SystemField::ValidFrom.name());
            reads |= is_past && updates;
        }
        Action::Update { change, from } => {
            let expressions = change.values.iter().map(|(_, value)| value).chain(change.condition.as_deref());
            reads |= !from.is_empty() || expressions.into_iter().any(|expr| names_field(table, expr));
            rights.push(Right::Update);
        }
        Action::Delete { condition, using } => {
            reads |= !using.is_empty() || condition.as_deref().is_some_and(|expr| names_field(table, expr));
            rights.push(Right::Delete);
        }
        Action::Truncate(_) => rights.push(Right::Delete),
        Action::Read { .. } | Action::Answer { .. } => reads = true,
        Action::Consume(_) => rights = of_insert(&OnConflict::Replace),
    }
    rights.extend(reads.then_some(Right::Select).into_iter().chain((reads && is_past).then_some(Right::History)));
    scope.require(&rights, table.id, &table.name).map(|()| reads)
}

fn names_field(table: &Table, expr: &Expr) -> bool {
    let found = visit_expressions(expr, |expr| {
        let names = match expr {
            Expr::Identifier(name) => std::slice::from_ref(name),
            Expr::CompoundIdentifier(path) => path,
            _ => &[],
        };
        let is_field = |name: String| table.find(&name).is_some() || Field::is_hidden(&name);
        if names.iter().map(name_of).any(is_field) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    found.is_break()
}

/// Each row's classification, as a place among them.
pub(super) fn levels(scope: &Scope, rows: &RecordBatch) -> Vec<usize> {
    match rows.column_by_name(SystemField::Classification.name()) {
        Some(given) => given.as_string_view().iter().map(|name| level(name.unwrap_or_default())).collect(),
        None => vec![level(&scope.settings.classification); rows.num_rows()],
    }
}

/// Refuses rows to be stored that are above the caller's clearance, or that the permit does not let through.
pub(super) async fn check_rows(scope: &Scope, table: &Table, permit: &Arc<Permit>, rows: &RecordBatch) -> Result<()> {
    let (user, levels) = (&scope.access.user, levels(scope, rows));
    if let Some(row) = levels.iter().position(|level| *level > user.stored.clearance as usize) {
        let refusal = error!(
            Denied,
            "a row classified {} is above the clearance of user {}; give a lower _classification, or SET classification",
            CLASSIFICATIONS.get(levels[row]).unwrap_or(&"otherwise"),
            shown(&user.name)
        );
        return Err(refusal.at_row(row));
    }
    match permit.first_refused(&scope.engine.files, rows, scope.provisional_stamp()).await? {
        Some(row) => {
            Err(error!(Denied, "a new row does not pass the policies of table {}", shown(&table.name)).at_row(row))
        }
        None => Ok(()),
    }
}
