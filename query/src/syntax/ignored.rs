//! Refuses the clauses that the parser takes, and that DataFusion would pass over without a word.
//!
//! The patterns name every field, so that a parser with more clauses does not compile until they are judged here.

use datafusion::sql::sqlparser::ast::{
    DuplicateTreatment, Expr, Function, FunctionArguments, Join, JoinConstraint, JoinOperator, Query, Select,
    TableAlias, TableFactor,
};
use quire_model::{Result, refuse};

/// Each clause's name, and whether it is there.
fn refuse_any(clauses: &[(&str, bool)]) -> Result<()> {
    match clauses.iter().find(|(_, is_given)| *is_given) {
        Some((name, _)) => refuse!(NotSupported, "{name} is not supported"),
        None => Ok(()),
    }
}

pub(crate) fn check_query(query: &Query) -> Result<()> {
    let Query {
        with,
        for_clause,
        settings,
        format_clause,
        body: _,
        order_by: _,
        limit_clause: _,
        fetch: _,
        locks: _,
        pipe_operators: _,
    } = query;
    for named in with.iter().flat_map(|with| &with.cte_tables) {
        check_alias(&named.alias)?;
        refuse_any(&[("FROM after a WITH query", named.from.is_some())])?;
    }
    refuse_any(&[
        ("FOR XML, JSON or BROWSE", for_clause.is_some()),
        ("SETTINGS", settings.is_some()),
        ("FORMAT", format_clause.is_some()),
    ])
}

pub(crate) fn check_select(select: &Select) -> Result<()> {
    let Select {
        from,
        select_modifiers,
        exclude,
        prewhere,
        connect_by,
        distribute_by,
        value_table_mode,
        select_token: _,
        optimizer_hints: _,
        distinct: _,
        top: _,
        top_before_distinct: _,
        projection: _,
        into: _,
        lateral_views: _,
        selection: _,
        group_by: _,
        cluster_by: _,
        sort_by: _,
        having: _,
        named_window: _,
        qualify: _,
        window_before_qualify: _,
        flavor: _,
    } = select;
    from.iter().flat_map(|from| &from.joins).try_for_each(check_join)?;
    refuse_any(&[
        ("this form of SELECT", select_modifiers.is_some() || exclude.is_some() || value_table_mode.is_some()),
        ("PREWHERE", prewhere.is_some()),
        ("CONNECT BY", !connect_by.is_empty()),
        ("DISTRIBUTE BY", !distribute_by.is_empty()),
    ])
}

pub(crate) fn check_join(Join { global, join_operator, relation: _ }: &Join) -> Result<()> {
    if let JoinOperator::Join(JoinConstraint::None) | JoinOperator::Inner(JoinConstraint::None) = join_operator {
        refuse!(Syntax, "syntax error: JOIN needs ON or USING; for every pair of rows, write CROSS JOIN");
    }
    refuse_any(&[("GLOBAL JOIN", *global)])
}

pub(crate) fn check_table(table: &TableFactor) -> Result<()> {
    let (alias, is_numbered, is_sampled) = match table {
        TableFactor::Table {
            alias,
            with_ordinality,
            sample,
            with_hints,
            index_hints,
            version,
            partitions,
            json_path,
            name: _,
            args: _,
        } => {
            refuse_any(&[
                ("a hint after a table", !with_hints.is_empty() || !index_hints.is_empty()),
                ("this form of table", version.is_some() || !partitions.is_empty() || json_path.is_some()),
            ])?;
            (alias, *with_ordinality, sample.is_some())
        }
        TableFactor::Derived { alias, sample, lateral: _, subquery: _ } => (alias, false, sample.is_some()),
        TableFactor::Function { alias, with_ordinality, .. } | TableFactor::UNNEST { alias, with_ordinality, .. } => {
            (alias, *with_ordinality, false)
        }
        TableFactor::NestedJoin { table_with_joins, alias } => {
            table_with_joins.joins.iter().try_for_each(check_join)?;
            (alias, false, false)
        }
        // DataFusion refuses the others.
        _ => return Ok(()),
    };
    if is_sampled {
        refuse!(NotSupported, "TABLESAMPLE is not supported; filter with random() < fraction");
    }
    refuse_any(&[("WITH ORDINALITY", is_numbered)])?;
    alias.iter().try_for_each(check_alias)
}

fn check_alias(TableAlias { columns, at, name: _, explicit: _ }: &TableAlias) -> Result<()> {
    refuse_any(&[
        ("a type in an alias's list of names", columns.iter().any(|column| column.data_type.is_some())),
        ("AT after an alias", at.is_some()),
    ])
}

pub(crate) fn check_cast(expr: &Expr) -> Result<()> {
    let Expr::Cast { array, format, kind: _, expr: _, data_type: _ } = expr else { return Ok(()) };
    refuse_any(&[("ARRAY after a cast's type", *array), ("FORMAT in a cast", format.is_some())])
}

pub(crate) fn is_distinct(call: &Function) -> bool {
    matches!(&call.args, FunctionArguments::List(list) if list.duplicate_treatment == Some(DuplicateTreatment::Distinct))
}

/// The first of the call's clauses that only an aggregate or a window function takes.
pub(crate) fn clause_over_rows(call: &Function) -> Option<&'static str> {
    let Function { args, filter, null_treatment, over, within_group, parameters, name: _, uses_odbc_syntax: _ } = call;
    let clauses = [
        ("OVER", over.is_some()),
        ("FILTER", filter.is_some()),
        ("DISTINCT", is_distinct(call)),
        ("WITHIN GROUP", !within_group.is_empty()),
        ("IGNORE or RESPECT NULLS", null_treatment.is_some()),
        ("clause among its arguments", matches!(args, FunctionArguments::List(list) if !list.clauses.is_empty())),
        ("second list of arguments", *parameters != FunctionArguments::None),
    ];
    clauses.into_iter().find_map(|(name, is_given)| is_given.then_some(name))
}
