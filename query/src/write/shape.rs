//! Turns a write's input into stored rows: converts each column, fills in defaults, and checks the constraints.
//!
//! Every row that is stored, by any statement and through any door, has passed through here.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Float64Array, Int64Array, RecordBatch, StringViewArray, StringViewBuilder, new_null_array,
};
use arrow::compute::is_not_null;
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::Float64Type;
use quire_model::convert::{convert, json, value_text};
use quire_model::names::shown;
use quire_model::settings::CLASSIFICATIONS;
use quire_model::{Error, Field, FieldId, Result, SystemField, Table, Type, error, refuse};
use quire_proto::{Check, ReserveRequest, Right};
use quire_store::{Permit, key_text, periods_of, stored_batch};
use serde_json::value::RawValue;

use super::builder::columns_of;
use super::formulas::{default_values, kept_check};
use super::labels::{Heir, LABELS, Lowering};
use super::rights;
use crate::Scope;
use crate::plan::Formula;

const BATCH_ROWS: usize = 16 << 10;
const BATCH_BYTES: usize = 16 << 20;

/// What a column of the input is for.
#[derive(Debug, Clone)]
pub(crate) enum Input {
    Field(Field),
    /// A member of a collection's `doc`.
    Undeclared(String),
}

impl Input {
    pub fn all<'a>(table: &Table, names: impl Iterator<Item = &'a str>) -> Result<Vec<Self>> {
        let mut seen = std::collections::HashSet::new();
        let input = |name| match (table.field(name), SystemField::named(name)) {
            _ if !seen.insert(name) => refuse!(DuplicateField, "field {} is given twice", shown(name)),
            (Ok(field), _) if field.is_offset() => {
                refuse!(Generated, "a topic's commit assigns _offset, which cannot be given")
            }
            (Ok(field), _) if field.embedding.is_some() => {
                refuse!(Generated, "field {} is embedded by the indexer, and cannot be given", shown(name))
            }
            (Ok(field), _) => Ok(Self::Field(field.clone())),
            (_, Some(SystemField::ValidFrom | SystemField::ValidTo)) if table.topic.is_some() => {
                refuse!(Generated, "a message is valid from its commit for as long as its topic retains it")
            }
            (_, Some(system)) if system.may_be_given() => Ok(Self::Field(system.field())),
            (_, Some(_)) => refuse!(Generated, "field {} is set by Quire, and cannot be given", shown(name)),
            (Err(_), None) if table.doc.is_some() => Ok(Self::Undeclared(name.into())),
            (Err(unknown), None) => Err(unknown),
        };
        names.map(input).collect()
    }

    /// For names that a statement lists. A collection would keep a misspelt label in `doc`, and leave the row without it.
    pub fn listed<'a>(table: &Table, names: impl Iterator<Item = &'a str>) -> Result<Vec<Self>> {
        let inputs = Self::all(table, names)?;
        for input in &inputs {
            if let Self::Undeclared(name) = input
                && let Some(meant) = SystemField::nearly_named(name)
            {
                refuse!(
                    UnknownField,
                    "field {} is not declared; did you mean {}? If not, declare it or give it inside doc",
                    shown(name),
                    shown(meant.name())
                );
            }
        }
        Ok(inputs)
    }

    pub fn is(&self, id: FieldId) -> bool {
        matches!(self, Self::Field(field) if field.id == id)
    }
}

pub(super) struct Shape<'a> {
    scope: &'a Scope,
    table: &'a Table,
    inputs: Vec<Input>,
    /// What is stored: the table's fields, then the system fields that a commit's stamp cannot supply.
    pub fields: Vec<Field>,
    checks: Vec<(&'a Check, Arc<Formula>)>,
    /// What every row must pass, unless the caller is an admin.
    permit: Option<Arc<Permit>>,
    /// An update keeps stored values, which only an admin is sure to be allowed to read in an error.
    hides_values: bool,
    pub heir: Option<Heir>,
}

impl<'a> Shape<'a> {
    /// With `stores_all`, the layout is the same whatever the inputs, so that two shapes can feed one write.
    /// Its rows must pass the policies of `commands`.
    pub async fn new(
        scope: &'a Scope,
        table: &'a Table,
        inputs: Vec<Input>,
        stores_all: bool,
        commands: &[Right],
    ) -> Result<Self> {
        let permit = scope.sight(table, commands).await?.permit;
        let is_given = |system: SystemField| inputs.iter().any(|input| input.is(system.id()));
        let is_stored = |system: &SystemField| match system {
            SystemField::ValidFrom | SystemField::ValidTo => {
                stores_all || is_given(SystemField::ValidFrom) || is_given(SystemField::ValidTo)
            }
            other => is_given(*other) || (stores_all && (other.may_be_given() || *other == SystemField::Tenant)),
        };
        let fields = table
            .stored_fields()
            .cloned()
            .chain(SystemField::ALL.into_iter().filter(is_stored).map(SystemField::field))
            .collect();
        let checks = table.checks.iter().map(|check| Ok((check, kept_check(scope, table, &check.condition)?)));
        let hides_values = !scope.is_admin && !commands.contains(&Right::Insert);
        Ok(Self {
            scope,
            table,
            fields,
            hides_values,
            checks: checks.collect::<Result<_>>()?,
            inputs,
            permit,
            heir: None,
        })
    }

    /// For rows that may be new versions of records, and then take their labels.
    pub async fn inheriting(mut self, lowering: Lowering) -> Result<Self> {
        let gives_labels = self.inputs.iter().any(|input| LABELS.iter().any(|label| input.is(label.id())));
        self.heir = Some(Heir::new(self.scope, self.table, gives_labels, lowering).await?);
        self.fields.retain(|field| !LABELS.iter().any(|label| label.id() == field.id));
        self.fields.extend(LABELS.map(SystemField::field));
        Ok(self)
    }

    /// An input of a few bytes can stand for any number of NULLs, each of which becomes a whole row.
    pub fn rows_at_once(&self) -> usize {
        (BATCH_BYTES / self.fields.iter().map(|field| field.ty.least_bytes()).sum::<usize>()).clamp(1, BATCH_ROWS)
    }

    /// Whether every key is a new `_id`, which cannot be taken.
    pub fn makes_its_keys(&self) -> bool {
        self.table
            .fields_with(&self.table.key)
            .all(|field| field.is_generated_key() && !self.inputs.iter().any(|input| input.is(field.id)))
    }

    pub async fn apply(&self, input: &RecordBatch) -> Result<RecordBatch> {
        let (rows, mut columns) = (input.num_rows(), Vec::with_capacity(self.fields.len()));
        for field in &self.fields {
            let in_field = |refusal: Error| refusal.within(format_args!("field {}", shown(&field.name)));
            let given = self
                .inputs
                .iter()
                .position(|input| input.is(field.id))
                .map(|place| convert(input.column(place), &field.ty));
            let mut values = match given.transpose().map_err(in_field)? {
                Some(given)
                    if given.null_count() > 0
                        && Field::is_hidden(&field.name)
                        && field.id != SystemField::Tenant.id() =>
                {
                    let default = default(self.scope, self.table, field, rows).await?;
                    zip(&is_not_null(&given)?, &given, &default)?
                }
                Some(given) => given,
                None => default(self.scope, self.table, field, rows).await.map_err(in_field)?,
            };
            if self.table.doc == Some(field.id) {
                values = self.with_undeclared(values, input).map_err(in_field)?;
            }
            check_values(field, &values).map_err(in_field)?;
            columns.push((field, values));
        }
        let mut stored = stored_batch(&columns, rows)?;
        self.check_periods(&stored)?;
        if let Some(heir) = &self.heir {
            let given = self.inputs.iter().position(|input| input.is(SystemField::Classification.id()));
            stored = heir.apply(self.scope, stored, given.map(|place| input.column(place))).await?;
        }
        if let Some(permit) = &self.permit {
            rights::check_rows(self.scope, self.table, permit, &stored).await?;
        }
        for (check, formula) in &self.checks {
            let fields = || Vec::from_iter(self.table.fields_with(&FieldId::all(&check.fields)).cloned());
            let fails = |row: &str| {
                error!(CheckFailed, "{row} fails check {} of table {}", shown(&check.name), shown(&self.table.name))
            };
            let passes =
                formula.evaluate(&stored).map_err(|cause| if self.hides_values { fails("a row") } else { cause })?;
            match passes.as_boolean().iter().position(|passes| passes == Some(false)) {
                Some(row) if self.hides_values => return Err(fails("a row").at_row(row)),
                Some(row) => return Err(fails(&key_text(&fields(), &columns_of(&stored, &fields()), row)).at_row(row)),
                None => {}
            }
        }
        Ok(stored)
    }

    /// Each document with the row's undeclared values as members. A NULL takes its member away.
    fn with_undeclared(&self, documents: ArrayRef, input: &RecordBatch) -> Result<ArrayRef> {
        let columns = self.inputs.iter().zip(input.schema_ref().fields()).zip(input.columns());
        let members = columns.filter_map(|((input, column), values)| match input {
            Input::Undeclared(name) if json::holds_json(column) => {
                Some(convert(values, &Type::Json).map(|json| (name, json.as_string_view().clone())))
            }
            Input::Undeclared(name) => Some(json::column(values, false).map(|json| (name, json))),
            Input::Field(_) => None,
        });
        let members = members.collect::<Result<Vec<_>>>()?;
        if members.is_empty() {
            return Ok(documents);
        }
        let mut merged = StringViewBuilder::with_capacity(documents.len());
        for (row, document) in documents.as_string_view().iter().enumerate() {
            let not_an_object =
                |_| error!(BadValue, "the document is not an object, so it cannot take fields").at_row(row);
            let mut object: BTreeMap<String, &RawValue> =
                serde_json::from_str(document.unwrap_or("{}")).map_err(not_an_object)?;
            for (name, values) in &members {
                match values.is_valid(row).then(|| serde_json::from_str(values.value(row)).ok()).flatten() {
                    Some(value) => object.insert(name.to_string(), value),
                    None => object.remove(*name),
                };
            }
            merged.append_value(serde_json::to_string(&object).map_err(not_an_object)?);
        }
        convert(&(Arc::new(merged.finish()) as ArrayRef), &Type::Json)
    }

    fn check_periods(&self, rows: &RecordBatch) -> Result<()> {
        let [Some(from), Some(to)] =
            [SystemField::ValidFrom, SystemField::ValidTo].map(|end| rows.column_by_name(end.name()))
        else {
            return Ok(());
        };
        let Some(row) = periods_of(from, to, self.scope.now.next()).iter().position(|period| period.is_empty()) else {
            return Ok(());
        };
        let start = if from.is_null(row) { "the commit".into() } else { value_text(from, row) };
        Err(error!(BadValue, "the valid period from {start} to {} is empty or reversed", value_text(to, row))
            .at_row(row))
    }
}

fn check_values(field: &Field, values: &ArrayRef) -> Result<()> {
    let first =
        |is_bad: &dyn Fn(&str) -> bool| values.as_string_view().iter().position(|text| text.is_some_and(is_bad));
    let value = |row| shown(&value_text(values, row));
    let fault = match (SystemField::with_id(field.id), field.max_chars) {
        _ if field.not_null && values.null_count() > 0 => (0..values.len())
            .find(|row| values.is_null(*row))
            .map(|row| error!(Null, "NULL is not allowed").at_row(row)),
        (Some(SystemField::Confidence), _) => {
            let row = values
                .as_primitive::<Float64Type>()
                .values()
                .iter()
                .position(|confidence| !(0.0..=1.0).contains(confidence));
            row.map(|row| error!(OutOfRange, "{} is not from 0 to 1", value(row)).at_row(row))
        }
        (Some(SystemField::Classification), _) => first(&|level| !CLASSIFICATIONS.contains(&level))
            .map(|row| error!(BadParameter, "{} is not one of {}", value(row), CLASSIFICATIONS.join(", ")).at_row(row)),
        (_, Some(chars)) => first(&|text| text.len() > chars as usize && text.chars().count() > chars as usize)
            .map(|row| error!(TooLong, "{} is longer than {chars} characters", value(row)).at_row(row)),
        _ => None,
    };
    fault.map_or(Ok(()), Err)
}

/// What a field holds when a write does not give it.
pub(super) async fn default(scope: &Scope, table: &Table, field: &Field, rows: usize) -> Result<ArrayRef> {
    let text = |value: &str| Arc::new(StringViewArray::from_iter_values(std::iter::repeat_n(value, rows))) as ArrayRef;
    Ok(match (SystemField::with_id(field.id), &field.default) {
        (Some(SystemField::Classification), _) => text(&scope.settings.classification),
        (Some(SystemField::Tenant), _) if let Some(tenant) = &scope.access.user.stored.tenant => text(tenant),
        (Some(SystemField::Source), _) => text(&scope.settings.source),
        (Some(SystemField::Collector), _) => text(&scope.settings.collector),
        (Some(SystemField::Confidence), _) => Arc::new(Float64Array::from_value(scope.settings.confidence, rows)),
        (_, Some(default)) => convert(&default_values(scope, default, rows)?, &field.ty)?,
        _ if field.is_generated_key() => new_ids(scope, rows),
        _ if field.serial => {
            let branch = scope.branch()?;
            let request =
                ReserveRequest { branch: branch.id.0, table: table.id.0, field: field.id.0, count: rows as u32 };
            Arc::new(Int64Array::from_iter_values((branch.copies.writer.reserve(request).await?.first..).take(rows)))
        }
        _ if table.doc == Some(field.id) => text("{}"),
        _ => new_null_array(&field.ty.arrow(), rows),
    })
}

/// UUIDv7s as 32 hex digits, ascending.
fn new_ids(scope: &Scope, rows: usize) -> ArrayRef {
    let millis = (scope.engine.clock.now().0 / 1000) as u64;
    let mut ids: Vec<_> =
        (0..rows).map(|_| uuid::Builder::from_unix_timestamp_millis(millis, &rand::random()).into_uuid()).collect();
    ids.sort_unstable();
    let (mut texts, mut buffer) = (StringViewBuilder::with_capacity(rows), [0; 32]);
    ids.iter().for_each(|id| texts.append_value(id.simple().encode_lower(&mut buffer)));
    Arc::new(texts.finish())
}
