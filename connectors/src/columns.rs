//! Matches a file's columns with a table's fields, and turns cells into values of their types.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, TimestampMicrosecondArray};
use arrow::datatypes::Schema;
use quire_model::convert::{convert, json, text};
use quire_model::names::{shown, suggestion};
use quire_model::{Field, Result, SystemField, Type, error, refuse};

use crate::DecimalMark;
use crate::cells::{Chunk, Kind};
use crate::numbers::{plain, without_zero_fraction};
use crate::survey::{Survey, is_number, is_time};

/// The table that the files go into.
#[derive(Debug, Default)]
pub struct Target {
    fields: Vec<(String, Type)>,
    /// A table that is yet to be made, or a collection, takes any column.
    is_closed: bool,
}

impl Target {
    pub fn new_table() -> Self {
        Self::default()
    }

    pub fn existing(schema: &Schema, is_collection: bool) -> Result<Self> {
        let fields = schema.fields().iter().map(|field| Ok((field.name().clone(), Type::of(field)?)));
        Ok(Self { fields: fields.collect::<Result<_>>()?, is_closed: !is_collection })
    }

    pub(crate) fn has_fields(&self) -> bool {
        self.is_closed
    }

    pub(crate) fn is_collection(&self) -> bool {
        !self.is_closed && !self.fields.is_empty()
    }

    pub(crate) fn declares(&self, header: &str) -> bool {
        self.declared(header).is_some()
    }

    /// The field that a header names: exactly, or else whatever its case and surrounding spaces.
    pub(crate) fn declared(&self, header: &str) -> Option<(String, Type)> {
        let folded = header.trim().to_lowercase();
        let exact = self.fields.iter().find(|(name, _)| name == header);
        let own = exact.or_else(|| self.fields.iter().find(|(name, _)| name.to_lowercase() == folded)).cloned();
        let system = || {
            SystemField::named(&folded)
                .map(|field| field.field().ty)
                .or(Field::is_hidden(&folded).then_some(Type::String))
        };
        own.or_else(|| system().map(|ty| (folded.clone(), ty)))
    }

    /// The name under which a column is sent, and its type if the table has one for it.
    pub(crate) fn field(&self, header: &str) -> Result<(String, Option<Type>)> {
        match self.declared(header) {
            Some((name, ty)) => Ok((name, Some(ty))),
            None if self.is_closed => {
                let hint = suggestion(header.trim(), self.fields.iter().map(|(name, _)| name));
                refuse!(UnknownField, "the table has no field for column {}{hint}", shown(header))
            }
            None if self.is_collection() => Ok((header.trim().into(), None)),
            None => Ok((header.trim().to_lowercase(), None)),
        }
    }
}

/// The type that keeps the values of two files' columns.
pub(crate) fn wider(one: Type, other: Type) -> Type {
    let either = |wanted: &Type| [&one, &other].contains(&wanted);
    match (&one, &other) {
        _ if one == other => one,
        (Type::Decimal { scale: a, .. }, Type::Decimal { scale: b, .. }) => {
            Type::Decimal { precision: 38, scale: *a.max(b) }
        }
        (Type::Decimal { scale, .. }, Type::Int) | (Type::Int, Type::Decimal { scale, .. }) => {
            Type::Decimal { precision: 38, scale: *scale }
        }
        _ if is_number(&one) && is_number(&other) => Type::Float,
        _ if is_time(&one) && is_time(&other) => {
            if either(&Type::Timestamptz) {
                Type::Timestamptz
            } else {
                Type::Timestamp
            }
        }
        _ => Type::String,
    }
}

fn is_spelt(ty: &Type) -> bool {
    is_number(ty) || is_time(ty)
}

/// The cells as the text that SQL would take for the type.
fn texts<'a>(chunk: &'a Chunk, column: usize, ty: &'a Type) -> impl Iterator<Item = Option<&'a str>> + Clone {
    let keeps_blanks = *ty == Type::String;
    chunk.cells(column).map(move |cell| {
        cell.map(|(value, _)| value).filter(|value| keeps_blanks || !value.trim_ascii_start().is_empty())
    })
}

/// The column's values if they are spelt as in SQL, which takes no survey. `None` if it takes one to tell.
///
/// `has_points` remembers that a value has shown the column's decimal mark to be the point.
pub(crate) fn read_plainly(chunk: &Chunk, column: usize, ty: &Type, has_points: &mut bool) -> Result<Option<ArrayRef>> {
    let cells = texts(chunk, column, ty);
    if *ty == Type::Json {
        let quoted =
            |(value, kind): (_, _)| if kind == Kind::Text { Cow::from(json::string(value)) } else { Cow::from(value) };
        let cells: Vec<_> = chunk.cells(column).map(|cell| cell.map(quoted)).collect();
        return text::column(cells.iter().map(Option::as_deref), ty).map(Some);
    }
    if !is_spelt(ty) {
        return text::column(cells, ty).map(Some);
    }
    if matches!(ty, Type::Float | Type::Decimal { .. }) && !*has_points {
        let mut pointed = cells.clone().flatten().filter(|value| value.contains('.')).peekable();
        let has_any = pointed.peek().is_some();
        *has_points = pointed.any(|value| plain(value.trim(), DecimalMark::Comma).is_none());
        if has_any && !*has_points {
            return Ok(None);
        }
    }
    Ok(text::column(cells, ty).ok())
}

/// The column's numbers or times, read as the survey found them to be spelt.
pub(crate) fn read_spelt(chunk: &Chunk, column: usize, ty: &Type, survey: &Survey) -> Result<ArrayRef> {
    let cells = texts(chunk, column, ty).map(|cell| cell.map(str::trim).filter(|value| !value.is_empty()));
    let unreadable = |row: usize, value: &str| error!(BadText, "{} is not a valid {ty}", shown(value)).at_row(row);
    if is_time(ty) {
        let format = survey.date_format(column)?;
        let micros = cells.enumerate().map(|(row, cell)| {
            cell.map(|value| Ok(format.read(value).ok_or_else(|| unreadable(row, value))?.micros)).transpose()
        });
        return convert(&(Arc::new(micros.collect::<Result<TimestampMicrosecondArray>>()?) as ArrayRef), ty);
    }
    let mark = survey.mark(column)?;
    let numbers = cells.clone().zip(chunk.cells(column)).enumerate().map(|(row, (cell, kind))| {
        let (Some(value), Some((_, kind))) = (cell, kind) else { return Ok(None) };
        match plain(value, if kind == Kind::Scalar { DecimalMark::Point } else { mark }) {
            Some(number) if *ty == Type::Int => Ok(Some(without_zero_fraction(number))),
            None if value.contains(['.', ',']) => Err(unreadable(row, value)),
            number => Ok(number.or(Some(value.into()))),
        }
    });
    let numbers = numbers.collect::<Result<Vec<_>>>()?;
    text::column(numbers.iter().map(Option::as_deref), ty).map_err(|refusal| {
        match refusal.row.map(|row| row as usize) {
            Some(row) if refusal.code == quire_model::Code::BadText => {
                unreadable(row, cells.clone().nth(row).flatten().unwrap_or_default())
            }
            _ => refusal,
        }
    })
}
