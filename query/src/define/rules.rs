//! Policies and masks, and what they keep others from dropping.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{EmptyRelation, Expr, LogicalPlan, LogicalPlanBuilder};
use quire_model::catalog::{self, Level, MAIN, Relation};
use quire_model::names::{self, shown};
use quire_model::rules::Rule;
use quire_model::{BranchId, Code, Field, Result, SystemField, Table, TableId, Type, error, refuse};
use quire_proto::entry::Kind;
use quire_proto::{Entry, Rules};

use super::{Proposal, exists, unless};
use crate::Scope;
use crate::errors::Refused;
use crate::govern::{check_rule, plan_rule, rule_scope};
use crate::plan::Planner;
use crate::syntax::{IfExists, NewRule, RuleKind};

const MAX_RULES: usize = 1_000;

/// What the entry with the table's id has.
fn switches(scope: &Scope, table: &Table) -> Rules {
    let of = |all: &Rules| Rules {
        enforces_policies: all.enforces_policies,
        requires_purpose: all.requires_purpose,
        ..Rules::default()
    };
    scope.catalog.rules(table.id).map(|all| of(&all.stored)).unwrap_or_default()
}

/// The table's masks, or its policies.
fn listed<'a>(scope: &'a Scope, table: &Table, is_mask: bool) -> &'a [Rule] {
    match scope.catalog.rules(table.id) {
        Some(rules) if is_mask => &rules.masks,
        Some(rules) => &rules.policies,
        None => &[],
    }
}

fn entry(scope: &Scope, holder: u64, rules: Rules) -> Entry {
    catalog::entry(scope.database, holder, "", Kind::Rules(rules))
}

fn kind(is_mask: bool) -> &'static str {
    if is_mask { "mask" } else { "policy" }
}

pub(super) fn switch(scope: &Scope, table: &str, if_exists: bool, change: impl FnOnce(&mut Rules)) -> Result<Proposal> {
    let table = match scope.table(table) {
        Err(unknown) => return unless(if_exists && unknown.code == Code::UnknownTable, unknown),
        Ok(table) => table,
    };
    let mut rules = switches(scope, table);
    change(&mut rules);
    Ok(Proposal::of(Vec::new(), vec![entry(scope, table.id.0, rules)]))
}

pub(super) fn drop(scope: &Scope, table: &str, name: &str, is_mask: bool, if_exists: bool) -> Result<Proposal> {
    let table = match scope.table(table) {
        Err(unknown) => return unless(if_exists && unknown.code == Code::UnknownTable, unknown),
        Ok(table) => table,
    };
    let Some(old) = listed(scope, table, is_mask).iter().find(|rule| rule.stored.name == name) else {
        return unless(
            if_exists,
            error!(UnknownObject, "table {} has no {} {}", shown(&table.name), kind(is_mask), shown(name)),
        );
    };
    Ok(Proposal::of(vec![entry(scope, old.holder, Rules::default())], Vec::new()))
}

pub(super) async fn define(scope: &Scope, new: &NewRule) -> Result<Proposal> {
    let (table, is_mask) = (scope.table(&new.table)?, matches!(new.kind, RuleKind::Mask { .. }));
    let others = listed(scope, table, is_mask);
    let old = others.iter().find(|rule| rule.stored.name == new.name);
    if old.is_some() && new.if_exists != IfExists::Replace {
        return unless(new.if_exists == IfExists::Skip, exists(kind(is_mask), &new.name));
    }
    names::check(&new.name)?;
    let rule = bound(scope, table, new)
        .await
        .map_err(|refusal| refusal.within(format_args!("{} {}", kind(is_mask), shown(&new.name))))?;
    if old.is_none() && others.len() >= MAX_RULES {
        refuse!(Limit, "a table has at most {MAX_RULES} policies, and as many masks");
    }
    let (mut own, switches) = (Rules::default(), switches(scope, table));
    let list = if is_mask { &mut own.masks } else { &mut own.policies };
    list.push(rule);
    let mut put = vec![entry(scope, old.map_or(scope.catalog.next_id, |old| old.holder), own)];
    put.extend((!is_mask).then(|| entry(scope, table.id.0, Rules { enforces_policies: true, ..switches })));
    Ok(Proposal::of(Vec::new(), put))
}

/// The rule with copies of the definitions that it uses, once it is known to work.
async fn bound(scope: &Scope, table: &Table, new: &NewRule) -> Result<quire_proto::Rule> {
    let roles = new.roles.iter().map(|name| Ok(scope.catalog.principals.named(name)?.id)).collect::<Result<_>>()?;
    let mut rule = quire_proto::Rule { name: new.name.clone(), text: new.text.clone(), roles, ..Default::default() };
    let ty = match &new.kind {
        RuleKind::Policy { command, is_restrictive } => {
            (rule.command, rule.is_restrictive) = (command.map(Into::into), *is_restrictive);
            Type::Bool
        }
        RuleKind::Mask { field } => {
            let is_fixed = |field: &Field| {
                field.is_offset() || field.is_inner() || table.is_end(field) || table.key.contains(&field.id)
            };
            if Field::is_hidden(field) || is_fixed(table.field(field)?) {
                refuse!(
                    BadDefinition,
                    "{} is part of the key, an end of an edge or a system field, and cannot be masked",
                    shown(field)
                );
            }
            rule.field = table.field(field)?.id.0;
            table.field(field)?.ty.clone()
        }
    };
    let main = scope.main().await?;
    let system = SystemField::ALL.into_iter().filter(|field| *field != SystemField::Version).map(SystemField::field);
    let mut target = table.clone();
    target.fields.retain(|field| !field.is_inner());
    target.fields.extend(system);
    {
        let planning = rule_scope(scope, main.clone(), Arc::default());
        let planner = Planner::new(&planning);
        let (expr, schema) = plan_rule(&planner, &table.name, &target.fields, &new.text)?;
        let own: BTreeSet<_> = expr.column_refs().into_iter().map(|column| column.name.clone()).collect();
        if let Some(end) = [SystemField::ValidTo, SystemField::SystemTo].iter().find(|end| own.contains(end.name())) {
            refuse!(NotSupported, "a rule judges a version as it was written, so it cannot read {}", end.name());
        }
        let rows = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: schema.into() });
        let named = fields_named(
            &LogicalPlanBuilder::from(rows).project([expr]).and_then(LogicalPlanBuilder::build).refused()?,
        )?;
        let others = scope.catalog.tables(main.id).filter(|read| planner.reached.borrow().contains(&read.id));
        let others = others.flat_map(|read| &read.fields).filter(|field| named.contains(&field.name));
        let mut read =
            target.fields.iter().filter(|field| own.contains(&field.name) && field.id.0 != rule.field).chain(others);
        if let Some(field) = read.find(|field| field.embedding.is_some()) {
            refuse!(
                NotSupported,
                "a rule judges a version as it was written, so it cannot read the embedded field {}",
                shown(&field.name)
            );
        }
        target.key.clear();
        rule.table = Some(copy(main.id, &target, |field| own.contains(&field.name) || field.id.0 == rule.field));
        let reached = planner.reached.take();
        let relations = scope.catalog.relations(main.id).filter(|(_, relation)| reached.contains(&relation.id()));
        rule.reads.extend(relations.map(|(name, relation)| match relation {
            Relation::Table(read) => copy(main.id, read, |field| {
                named.contains(&field.name) || read.key.contains(&field.id) || field.is_offset()
            }),
            Relation::View(view) => catalog::entry(main.id.0, view.id.0, name, Kind::View(view.stored.clone())),
        }));
    }
    check_rule(scope, main, &Rule::new(&rule, table.id.0)?, &ty).await?;
    Ok(rule)
}

/// The names of the fields that the subqueries of a plan's one step read. Refuses what could differ from run to run.
fn fields_named(plan: &LogicalPlan) -> Result<BTreeSet<String>> {
    let (mut names, mut is_volatile) = (BTreeSet::new(), false);
    let visit = |step: &LogicalPlan| {
        step.apply_expressions(|expr| {
            expr.apply(|expr| {
                is_volatile |= expr.is_volatile_node();
                if let Expr::Column(column) | Expr::OuterReferenceColumn(_, column) = expr
                    && !std::ptr::eq(step, plan)
                {
                    names.insert(column.name.clone());
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    };
    plan.apply_with_subqueries(visit).refused()?;
    if is_volatile {
        refuse!(NotSupported, "a rule cannot use a function whose value is random");
    }
    Ok(names)
}

/// The table with only some of its fields, and with no constraint that another branch or the past may lack.
fn copy(main: BranchId, table: &Table, is_kept: impl Fn(&Field) -> bool) -> Entry {
    let mut table = table.clone();
    table.fields.retain(is_kept);
    table.fields.iter_mut().for_each(|field| (field.not_null, field.default) = (false, None));
    (table.checks, table.indexes, table.doc) = Default::default();
    catalog::entry(main.0, table.id.0, &table.name, Kind::Table(table.stored()))
}

/// Refuses a change that takes away a field, a table or a view that a rule uses.
pub(super) fn check_uses(scope: &Scope, Proposal { drop, put, .. }: &Proposal) -> Result<()> {
    let catalog = &scope.catalog;
    let is_dropped = |branch: u64, id: u64| drop.iter().any(|entry| (entry.parent, entry.id) == (branch, id));
    let Ok(main) = catalog.child(Level::Branch, scope.database, MAIN) else { return Ok(()) };
    let stays = |table: TableId| catalog.on_branches(table).any(|(branch, _)| !is_dropped(branch.0, table.0));
    let governed = catalog.all_rules().filter(|(table, rules)| rules.database == scope.database && stays(*table));
    for (kind, rule) in governed.flat_map(|(_, rules)| rules.all()) {
        let refusal = |what: &str, name: &str| {
            let (rule, table) = (shown(&rule.stored.name), shown(&rule.table.name));
            Err(error!(
                DependedOn,
                "{kind} {rule} of table {table} uses {what} {}; drop or replace the {kind} first",
                shown(name)
            ))
        };
        let reads = rule.stored.reads.iter().map(|read| (read, true));
        for (used, is_read) in rule.stored.table.iter().map(|table| (table, false)).chain(reads) {
            let changed = put.iter().find(|entry| entry.id == used.id && (entry.parent == main || !is_read));
            match (&used.kind, changed.and_then(|entry| Some((entry.parent, entry.kind.as_ref()?)))) {
                (Some(Kind::View(_)), changed) if changed.is_some() || is_dropped(main, used.id) => {
                    return refusal("view", &used.name);
                }
                _ if is_read && is_dropped(main, used.id) => return refusal("table", &used.name),
                (Some(Kind::Table(needed)), Some((branch, Kind::Table(after)))) => {
                    let before = catalog
                        .table_with(BranchId(branch), TableId(used.id))
                        .into_iter()
                        .flat_map(|table| &table.fields);
                    let has =
                        |fields: &[quire_proto::Field], field: &Field| fields.iter().any(|held| held.id == field.id.0);
                    if let Some(lost) =
                        before.into_iter().find(|field| has(&needed.fields, field) && !has(&after.fields, field))
                    {
                        return refusal("field", &lost.name);
                    }
                }
                _ => {}
            }
        }
    }
    Ok(())
}
