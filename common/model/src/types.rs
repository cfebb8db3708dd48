//! The types that a field can have, and the one Arrow type of each.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, TimeUnit};

use crate::names::{shown, suggestion};
use crate::{Result, limits, refuse};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Type {
    Bool,
    Int,
    Float,
    Decimal {
        precision: u8,
        scale: i8,
    },
    String,
    Bytes,
    Date,
    Timestamp,
    Timestamptz,
    /// Held as canonical text, so that it compares and sorts with no functions of its own.
    Uuid,
    Json,
    Vector(u16),
    List(Box<Type>),
}

const SPELLINGS: &[(Type, &[&str])] = &[
    (Type::Bool, &["bool", "boolean"]),
    (Type::Int, &["int", "integer", "bigint", "smallint", "tinyint", "int2", "int4", "int8", "int64"]),
    (Type::Float, &["float", "double", "double precision", "real", "float4", "float8", "float64"]),
    (Type::String, &["string", "text", "varchar", "character varying", "char", "character", "bpchar", "name"]),
    (Type::Bytes, &["bytes", "bytea", "blob"]),
    (Type::Date, &["date"]),
    (Type::Timestamp, &["timestamp", "timestamp without time zone", "datetime"]),
    (Type::Timestamptz, &["timestamptz", "timestamp with time zone"]),
    (Type::Uuid, &["uuid"]),
    (Type::Json, &["json", "jsonb"]),
];

impl Type {
    /// The key of the Arrow field metadata that tells `uuid` and `json` from other text.
    pub const METADATA_KEY: &str = "quire.type";
    /// What `decimal` and `numeric` mean without a precision.
    pub const NUMERIC: Self = Self::Decimal { precision: 38, scale: 10 };

    /// Reads any SQL spelling of a type, such as `VARCHAR(20)[]`.
    pub fn parse(spelling: &str) -> Result<Self> {
        let text = spelling.trim().to_lowercase();
        if let Some((element, _)) = text.strip_suffix(']').and_then(|rest| rest.rsplit_once('[')) {
            if element.matches('[').count() >= 6 {
                refuse!(Limit, "a list type has at most 6 dimensions");
            }
            return Ok(Self::List(Box::new(Self::parse(element)?)));
        }
        let (name, sizes) = match text.split_once('(').and_then(|(name, rest)| Some((name, rest.split_once(')')?))) {
            Some((name, (sizes, rest))) => (format!("{}{rest}", name.trim_end()), sizes.split(',').collect()),
            None => (text.clone(), Vec::new()),
        };
        let Ok(sizes) = sizes.iter().map(|size| size.trim().parse()).collect::<Result<Vec<u64>, _>>() else {
            refuse!(BadParameter, "the size in type {} is not a whole number", shown(spelling));
        };
        match (name.as_str(), sizes.as_slice()) {
            ("decimal" | "numeric" | "dec", []) => Ok(Self::NUMERIC),
            ("decimal" | "numeric" | "dec", &[precision]) => Self::decimal(precision, 0),
            ("decimal" | "numeric" | "dec", &[precision, scale]) => Self::decimal(precision, scale),
            ("vector", &[dimensions]) => Self::vector(dimensions),
            ("vector", _) => refuse!(BadParameter, "a vector needs its dimensions, as in vector(384)"),
            ("time" | "timetz" | "time with time zone" | "time without time zone" | "interval" | "money", _) => {
                refuse!(NotSupported, "a field cannot have type {name}")
            }
            _ => match SPELLINGS.iter().find(|(_, spellings)| spellings.contains(&name.as_str())) {
                Some((found, _)) => found.check_sizes(&name, &sizes).map(|()| found.clone()),
                None => {
                    let known = SPELLINGS.iter().flat_map(|(_, names)| *names).chain(&["decimal", "vector", "serial"]);
                    refuse!(UnknownObject, "type {} does not exist{}", shown(&name), suggestion(&name, known))
                }
            },
        }
    }

    /// Refuses what is in the brackets after this type's `name`, unless it is a size that the type can hold.
    fn check_sizes(&self, name: &str, sizes: &[u64]) -> Result<()> {
        let (least, most) = match self {
            _ if sizes.is_empty() => return Ok(()),
            Self::String => (1, u64::from(u32::MAX)),
            Self::Timestamp | Self::Timestamptz => (0, 6),
            Self::Float if name == "float" => (1, 53),
            _ => refuse!(Syntax, "type {name} takes no size"),
        };
        if !matches!(sizes, [size] if (least..=most).contains(size)) {
            refuse!(BadParameter, "type {name} takes one size, from {least} to {most}");
        }
        Ok(())
    }

    /// The `n` of a spelling such as `varchar(n)`.
    pub fn max_chars(spelling: &str) -> Option<u32> {
        spelling.split(['(', ')']).nth(1).filter(|_| Self::parse(spelling) == Ok(Self::String))?.parse().ok()
    }

    fn decimal(precision: u64, scale: u64) -> Result<Self> {
        if !(1..=38).contains(&precision) || scale > precision {
            refuse!(
                BadParameter,
                "decimal({precision},{scale}) needs 1 to 38 digits, and no more than that as its scale"
            );
        }
        Ok(Self::Decimal { precision: precision as u8, scale: scale as i8 })
    }

    pub fn vector(dimensions: u64) -> Result<Self> {
        match dimensions as usize {
            0 => refuse!(BadParameter, "a vector needs at least one dimension"),
            1..=limits::DIMENSIONS => Ok(Self::Vector(dimensions as u16)),
            _ => refuse!(Limit, "a vector has at most {} dimensions, not {dimensions}", limits::DIMENSIONS),
        }
    }

    pub fn arrow(&self) -> DataType {
        match self {
            Self::Bool => DataType::Boolean,
            Self::Int => DataType::Int64,
            Self::Float => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(*precision, *scale),
            Self::String | Self::Uuid | Self::Json => DataType::Utf8View,
            Self::Bytes => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Timestamptz => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::Vector(dimensions) => DataType::new_fixed_size_list(DataType::Float32, (*dimensions).into(), true),
            // Views inside a list could not be compacted without rebuilding the list.
            Self::List(element) => match element.arrow() {
                DataType::Utf8View => DataType::new_list(DataType::Utf8, true),
                other => DataType::new_list(other, true),
            },
        }
    }

    pub fn arrow_field(&self, name: &str, nullable: bool) -> Field {
        let field = Field::new(name, self.arrow(), nullable);
        if !self.is_special_text() {
            return field;
        }
        field.with_metadata(HashMap::from([(Self::METADATA_KEY.to_owned(), self.to_string())]))
    }

    fn is_special_text(&self) -> bool {
        match self {
            Self::List(element) => element.is_special_text(),
            other => matches!(other, Self::Uuid | Self::Json),
        }
    }

    /// The type that keeps the values of an Arrow field.
    pub fn of(field: &Field) -> Result<Self> {
        use DataType as Arrow;
        let of_child = |child: &Arc<Field>| Self::of(child).map(|element| Self::List(Box::new(element)));
        let plain = match field.data_type() {
            Arrow::Boolean => Self::Bool,
            integer if integer.is_integer() => Self::Int,
            float if float.is_floating() => Self::Float,
            Arrow::Decimal32(precision, scale)
            | Arrow::Decimal64(precision, scale)
            | Arrow::Decimal128(precision, scale)
            | Arrow::Decimal256(precision, scale) => {
                let precision = (i16::from(*precision) - i16::from(*scale.min(&0))).min(38);
                Self::decimal(precision as u64, i16::from(*scale).clamp(0, precision) as u64)?
            }
            Arrow::Utf8 | Arrow::LargeUtf8 | Arrow::Utf8View if field.extension_type_name() == Some("arrow.json") => {
                Self::Json
            }
            Arrow::FixedSizeBinary(16) if field.extension_type_name() == Some("arrow.uuid") => Self::Uuid,
            Arrow::Null | Arrow::Utf8 | Arrow::LargeUtf8 | Arrow::Utf8View | Arrow::Time32(_) | Arrow::Time64(_) => {
                Self::String
            }
            Arrow::Binary | Arrow::LargeBinary | Arrow::BinaryView | Arrow::FixedSizeBinary(_) => Self::Bytes,
            Arrow::Date32 | Arrow::Date64 => Self::Date,
            Arrow::Timestamp(_, None) => Self::Timestamp,
            Arrow::Timestamp(_, Some(_)) => Self::Timestamptz,
            Arrow::FixedSizeList(child, size) if child.data_type().is_floating() => Self::vector(*size as u64)?,
            Arrow::List(child) | Arrow::LargeList(child) | Arrow::FixedSizeList(child, _) => match child.data_type() {
                Arrow::Struct(_) | Arrow::Map(..) => Self::Json,
                _ => of_child(child)?,
            },
            Arrow::Struct(_) | Arrow::Map(..) => Self::Json,
            Arrow::Dictionary(_, values) => Self::of(&field.clone().with_data_type(values.as_ref().clone()))?,
            other => {
                refuse!(NotSupported, "column {} has type {other}, which a field cannot have", shown(field.name()))
            }
        };
        // Metadata can outlive a cast, so it counts only while it fits the values.
        let declared = field.metadata().get(Self::METADATA_KEY).and_then(|name| Self::parse(name).ok());
        Ok(declared.filter(|declared| declared.arrow() == plain.arrow()).unwrap_or(plain))
    }

    /// About how much memory a value takes even if it is NULL.
    pub fn least_bytes(&self) -> usize {
        if let Self::Vector(dimensions) = self { 4 * usize::from(*dimensions) } else { 16 }
    }

    /// Whether values of this type have an order, and so can be part of a key.
    pub fn is_ordered(&self) -> bool {
        !matches!(self, Self::Json | Self::Vector(_) | Self::List(_))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(f, "decimal({precision},{scale})"),
            Self::Vector(dimensions) => write!(f, "vector({dimensions})"),
            Self::List(element) => write!(f, "{element}[]"),
            plain => f.write_str(SPELLINGS.iter().find(|(ty, _)| ty == plain).map_or("", |(_, names)| names[0])),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_is_found_again_from_its_name_and_from_arrow() {
        let plain = SPELLINGS.iter().map(|(ty, _)| ty.clone()).chain([Type::NUMERIC, Type::Vector(3)]);
        for ty in plain.flat_map(|ty| [Type::List(Box::new(ty.clone())), ty]) {
            assert_eq!(Type::parse(&ty.to_string()).unwrap(), ty);
            assert_eq!(Type::of(&ty.arrow_field("x", true)).unwrap(), ty);
        }
        assert_eq!(Type::parse("TIMESTAMP(3) WITH TIME ZONE").unwrap(), Type::Timestamptz);
    }
}
