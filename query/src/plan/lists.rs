//! PostgreSQL's functions that make rows of a list, and a list or an object of values.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, ListArray, StringViewArray, StructArray};
use arrow::datatypes::{DataType, Field, Fields};
use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, TableAliasColumnDef, TableFactor, Value, visit_expressions,
};
use quire_model::convert::{convert, json};
use quire_model::{Result, Type, error, refuse};

use super::kernels::{ARRAY_OF, Kernel};
use super::spellings::{call, cast, taken};
use crate::syntax::{name_of, name_parts};

/// The numbers of a list's items, from 1.
pub(super) const SUBSCRIPTS: Kernel = Kernel {
    name: "subscripts of",
    arguments: 1..=2,
    returns: |_| DataType::new_list(DataType::Int64, true),
    run: |given| {
        let first = if given.len() > 1 { 0 } else { 1 };
        relisted(&given[0], |list| Arc::new(subscripts(list, first)))
    },
};
/// A list's items as `x`, each with its number as `n`.
pub(super) const NUMBERED: Kernel = Kernel {
    name: "numbered items",
    arguments: 1..=1,
    returns: |given| match &given[0] {
        DataType::List(item) => DataType::new_list(DataType::Struct(numbered_fields(item.data_type())), true),
        other => other.clone(),
    },
    run: |given| {
        relisted(&given[0], |list| {
            let columns = vec![list.values().clone(), Arc::new(subscripts(list, 1))];
            Arc::new(StructArray::new(numbered_fields(&list.value_type()), columns, None))
        })
    },
};
/// Takes names and values in turn.
pub(super) const OBJECT: Kernel =
    Kernel { name: "object of", arguments: 2..=100, returns: |_| DataType::Utf8View, run: object };

fn numbered_fields(item: &DataType) -> Fields {
    vec![Field::new("x", item.clone(), true), Field::new("n", DataType::Int64, true)].into()
}

/// For each of the values, whether or not a list holds it.
fn subscripts(list: &ListArray, first: i64) -> Int64Array {
    let mut numbers = vec![0; list.values().len()];
    for [start, end] in list.value_offsets().array_windows() {
        numbers[*start as usize..*end as usize].iter_mut().zip(first..).for_each(|(slot, number)| *slot = number);
    }
    numbers.into()
}

fn relisted(lists: &ArrayRef, items: impl FnOnce(&ListArray) -> ArrayRef) -> Result<ArrayRef> {
    let list = lists.as_list_opt().ok_or_else(|| error!(TypeMismatch, "only a list has subscripts"))?;
    let items = items(list);
    let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    Ok(Arc::new(ListArray::try_new(item, list.offsets().clone(), items, list.nulls().cloned())?))
}

fn object(given: &[ArrayRef]) -> Result<ArrayRef> {
    let (pairs, []) = given.as_chunks() else { refuse!(BadParameter, "an object takes a value for each name") };
    let pair = |[names, values]: &[ArrayRef; 2]| Ok((convert(names, &Type::String)?, json::column(values, true)?));
    let pairs = pairs.iter().map(pair).collect::<Result<Vec<_>>>()?;
    let for_row = |row: usize| {
        let member = |(names, values): &(ArrayRef, StringViewArray)| match names.is_null(row) {
            true => Err(error!(BadParameter, "the name of an object's member cannot be NULL")),
            false => Ok((json::string(names.as_string_view().value(row)), values.slice(row, 1))),
        };
        let mut text = String::new();
        json::object(&mut text, &pairs.iter().map(member).collect::<Result<Vec<_>>>()?, 0, true);
        Ok(Some(text))
    };
    Ok(Arc::new((0..given[0].len()).map(for_row).collect::<Result<StringViewArray>>()?))
}

/// Makes the text among an object's values JSON, unless it is that already.
pub(super) const QUOTED: Kernel = Kernel {
    name: "as json string",
    arguments: 1..=1,
    returns: |_| DataType::Utf8View,
    run: |given| Ok(Arc::new(json::column(&given[0], false)?)),
};

fn plain_arguments(given: &mut [FunctionArg]) -> Option<Vec<&mut Expr>> {
    let plain = given.iter_mut().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Some(value),
        _ => None,
    });
    plain.collect()
}

pub(super) fn respell(expr: &mut Expr) {
    let Expr::Function(function) = expr else { return };
    let name = name_parts(&function.name).pop().unwrap_or_default();
    let mut given = match &mut function.args {
        FunctionArguments::Subquery(rows) if name == "array" => {
            return *expr = call(ARRAY_OF.name, vec![Expr::Subquery(rows.clone())]);
        }
        FunctionArguments::List(given) => plain_arguments(&mut given.args).unwrap_or_default(),
        _ => return,
    };
    let number = |digits: &str| Expr::value(Value::Number(digits.into(), false));
    let length = |list, dimension| call("nullif", vec![call("array_length", vec![list, dimension]), number("0")]);
    *expr = match (name.as_str(), given.as_mut_slice()) {
        ("generate_subscripts", [list, _]) => call("unnest", vec![call(SUBSCRIPTS.name, vec![taken(list)])]),
        ("_pg_expandarray", [list]) => call("unnest", vec![call(NUMBERED.name, vec![taken(list)])]),
        ("array_upper", [list, dimension]) => cast(length(taken(list), taken(dimension)), &Type::Int),
        ("array_lower", [list, dimension]) => {
            cast(call("signum", vec![length(taken(list), taken(dimension))]), &Type::Int)
        }
        ("json_build_object" | "jsonb_build_object", all @ [_, ..]) => {
            cast(call(OBJECT.name, all.iter_mut().map(|value| taken(value)).collect()), &Type::Json)
        }
        _ => return,
    };
}

/// DataFusion's table functions take only constants, so a series that reads a field becomes an unnested list. As in
/// PostgreSQL the table's alias then names its one column too, if the statement uses it so.
pub(super) fn respell_table(table: &mut TableFactor, is_mentioned: impl Fn(&str) -> bool) {
    if let TableFactor::Table { name, alias, args: Some(given), .. } = table
        && name_parts(name) == ["generate_series"]
    {
        let reads_field = visit_expressions(&given.args, |expr| match expr {
            Expr::Identifier(_) | Expr::CompoundIdentifier(_) => std::ops::ControlFlow::Break(()),
            _ => std::ops::ControlFlow::Continue(()),
        });
        if let Some(ends) = plain_arguments(&mut given.args).filter(|_| reads_field.is_break()) {
            let array_exprs = vec![call("generate_series", ends.into_iter().map(taken).collect())];
            let (with_offset, with_offset_alias, with_ordinality) = Default::default();
            let alias = alias.take();
            *table = TableFactor::UNNEST { alias, array_exprs, with_offset, with_offset_alias, with_ordinality };
        }
    }
    let (alias, is_its_name) = match table {
        TableFactor::UNNEST { alias: Some(alias), array_exprs, .. } => (alias, array_exprs.len() == 1),
        TableFactor::Table { alias: Some(alias), args: Some(_), name, .. } => {
            let is_its_name = name_parts(name) == ["generate_series"] && is_mentioned(&name_of(&alias.name));
            (alias, is_its_name)
        }
        _ => return,
    };
    if is_its_name && alias.columns.is_empty() {
        alias.columns.push(TableAliasColumnDef { name: alias.name.clone(), data_type: None });
    }
}
