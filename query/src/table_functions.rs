//! Quire's functions that stand in `FROM`. Their arguments are the same for the whole statement.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::Schema;
use datafusion::catalog::TableProvider;
use datafusion::logical_expr::Expr;
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::convert::convert;
use quire_model::{Result, Type, error, refuse};

use crate::errors::Refused;
use crate::plan::Planner;
use crate::{Scope, graph, identity, system};

pub(crate) const NAMES: [&str; 5] =
    ["graph::reach", "graph::path", "graph::pagerank", "graph::components", "identity::resolve"];
const BATCH_ROWS: usize = 8192;

#[derive(Clone)]
pub(crate) struct Arguments {
    function: &'static str,
    values: Vec<Expr>,
}

impl Arguments {
    pub fn new(function: &'static str, values: Vec<Expr>) -> Self {
        Self { function, values }
    }

    /// `usage` names them, with the optional ones last.
    pub fn expect(&self, least: usize, usage: &[&str]) -> Result<()> {
        if !(least..=usage.len()).contains(&self.values.len()) {
            let optional = String::from_iter(usage[least..].iter().map(|name| format!(" [, {name}]")));
            refuse!(UnknownFunction, "{} takes ({}{optional})", self.function, usage[..least].join(", "));
        }
        Ok(())
    }

    /// `None` if it is NULL, or is left out.
    pub fn value(&self, place: usize, ty: &Type) -> Result<Option<ArrayRef>> {
        let Some(given) = self.values.get(place) else { return Ok(None) };
        let not_constant =
            || error!(NotSupported, "{} takes literals and parameters, and no field or subquery", self.function);
        let value = given.as_literal().ok_or_else(not_constant)?.to_array().refused()?;
        let value = convert(&value, ty).map_err(|cause| quire_model::Error { row: None, ..cause });
        Ok(Some(value.map_err(|cause| cause.within(format_args!("argument {} of {}", place + 1, self.function)))?)
            .filter(|value| value.is_valid(0)))
    }

    /// As [`Arguments::value`], but also `None` if it would have to be rounded.
    pub fn exact(&self, place: usize, ty: &Type) -> Result<Option<ArrayRef>> {
        let (value, finer) = match (self.value(place, ty)?, ty) {
            (Some(value), Type::Int | Type::Decimal { .. }) => (value, Type::Float),
            (Some(value), Type::Date) => (value, Type::Timestamp),
            (value, _) => return Ok(value),
        };
        Ok((self.value(place, &finer)? == Some(convert(&value, &finer)?)).then_some(value))
    }

    pub fn text(&self, place: usize) -> Result<Option<String>> {
        Ok(self.value(place, &Type::String)?.map(|text| text.as_string_view().value(0).into()))
    }

    /// One that decides the result's types, and so must be known before any parameter is.
    pub fn written_text(&self, place: usize) -> Option<&str> {
        self.values.get(place)?.as_literal()?.try_as_str()?
    }
}

/// A table whose columns are worked out, whole, each time that it is read.
pub(crate) fn computed<Columns>(
    scope: &Scope,
    fields: &[(&str, Type)],
    columns: impl Fn(Scope) -> Columns + Send + Sync + 'static,
) -> Result<Arc<dyn TableProvider>>
where
    Columns: Future<Output = Result<Vec<ArrayRef>>> + Send + 'static,
{
    let schema = Schema::new(Vec::from_iter(fields.iter().map(|(name, ty)| ty.arrow_field(name, true))));
    let in_batches = |all: Vec<ArrayRef>| {
        let rows = all.first().map_or(0, |column| column.len());
        let batch = move |first: usize| {
            Ok(all.iter().map(|column| column.slice(first, BATCH_ROWS.min(rows - first))).collect())
        };
        stream::iter((0..rows).step_by(BATCH_ROWS).map(batch))
    };
    system::gathered(scope, schema, move |scope| stream::once(columns(scope)).map_ok(in_batches).try_flatten().boxed())
}

/// `None` if the function is not one of these.
pub(crate) fn call(
    planner: &Planner,
    scope: &Scope,
    name: &str,
    values: &[Expr],
) -> Result<Option<Arc<dyn TableProvider>>> {
    let Some(function) = NAMES.into_iter().find(|known| *known == name) else { return Ok(None) };
    if scope.is_of_rule {
        refuse!(NotSupported, "a policy or a mask cannot call {function}; write a recursive subquery");
    }
    let given = Arguments::new(function, values.into());
    match function.strip_prefix("graph::") {
        Some(program) => graph::Call::new(planner, scope, program, given)?.into_table(scope),
        None => identity::call(scope, planner.when()?, given),
    }
    .map(Some)
}

/// For a client that asks before it binds. `texts` has the arguments that are written as texts.
pub(crate) fn argument_types(scope: &Scope, name: &str, texts: &[Option<String>]) -> Vec<Type> {
    match name.strip_prefix("graph::") {
        Some(program) => graph::argument_types(scope, program, texts),
        None if NAMES.contains(&name) => vec![Type::String; 2],
        None => Vec::new(),
    }
}
