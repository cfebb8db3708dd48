//! Gives each of DataFusion's errors its SQLSTATE, and carries ours through DataFusion unchanged.

use datafusion::common::{DataFusionError, SchemaError};
use datafusion::sql::sqlparser::parser::ParserError;
use quire_model::names::{shown, suggestion};
use quire_model::{Code, Error, Result, error};

use crate::output::shown_name;
use crate::plan::without_merged_tables;

/// DataFusion's errors are mostly sentences. The first of these words that one holds decides its code.
const WORDS: &[(&str, Code)] = &[
    ("LIMIT must be", Code::BadLimit),
    ("OFFSET must be", Code::BadOffset),
    ("column out of bounds", Code::BadReference),
    ("Cannot find column with position", Code::BadReference),
    ("No function matches", Code::UnknownFunction),
    ("Failed to coerce arguments", Code::UnknownFunction),
    ("Cannot coerce", Code::UnknownFunction),
    ("Cannot infer common", Code::UnknownFunction),
    ("Cannot get result type", Code::UnknownFunction),
    ("Aggregate functions are not allowed", Code::Grouping),
    ("non-boolean", Code::TypeMismatch),
    ("Incompatible inputs for Union", Code::TypeMismatch),
    ("more than one row", Code::Cardinality),
    ("ivide by zero", Code::DivisionByZero),
    ("verflow", Code::OutOfRange),
    ("placeholder", Code::UnknownParameter),
    ("not supported", Code::NotSupported),
];

pub(crate) const OTHER_SUBQUERY: &str = "this form of subquery is not supported; write it as a join";

/// What DataFusion lacks, in its words and in ours.
const LACKING: &[(&str, &str)] = &[
    ("Physical plan does not support", OTHER_SUBQUERY),
    ("subquery can only be used in", OTHER_SUBQUERY),
    ("sqltorel: Collate", "text sorts by code point, and COLLATE takes only collations that do, such as \"C\""),
    ("operator 'AtArrow'", "@> takes two lists or two JSON values"),
    ("Invalid function 'set_config'", "set_config is an output of a SELECT that has no FROM, WHERE or LIMIT"),
];

pub(crate) trait Refused<T> {
    fn refused(self) -> Result<T>;
}

impl<T> Refused<T> for Result<T, DataFusionError> {
    fn refused(self) -> Result<T> {
        self.map_err(|cause| refusal(&cause))
    }
}

impl<T> Refused<T> for Result<T, ParserError> {
    fn refused(self) -> Result<T> {
        self.map_err(|cause| syntax(&cause))
    }
}

pub(crate) fn carried(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

pub(crate) fn ungrouped(field: &str) -> Error {
    error!(Grouping, "field {} must be in GROUP BY, or inside an aggregate", shown(shown_name(field)))
}

fn syntax(cause: &ParserError) -> Error {
    match cause {
        ParserError::RecursionLimitExceeded => error!(TooComplex, "the statement is nested too deeply"),
        ParserError::TokenizerError(cause) | ParserError::ParserError(cause) => {
            error!(
                Syntax,
                "syntax error: {}",
                cause.replacen("Expected:", "expected", 1).replacen("found:", "found", 1)
            )
        }
    }
}

pub(crate) fn refusal(cause: &DataFusionError) -> Error {
    match Error::cause_of(cause) {
        Some(known) if known.code == Code::Io && known.message.contains("used disk space") => {
            return error!(OutOfMemory, "the statement needs more memory, and more disk than is free of --spill-limit");
        }
        Some(known) => return Error { row: None, ..known },
        None => {}
    }
    let by_words = |text: &str, otherwise| {
        let code = WORDS.iter().find(|(words, _)| text.contains(words)).map_or(otherwise, |(_, code)| *code);
        Error::new(code, tidied(text))
    };
    // The libraries draw a pattern's fault over several lines, and say it in the last.
    let whole = cause.find_root().to_string();
    if whole.contains("regex parse error") || whole.contains("Regular expression did not compile") {
        let fault = whole.lines().rev().find_map(|line| line.strip_prefix("error: "));
        return error!(BadRegex, "invalid regular expression: {}", fault.unwrap_or("it cannot be compiled"));
    }
    match cause.find_root() {
        DataFusionError::ArrowError(..) if whole.contains("overflow on") => by_words(&whole, Code::OutOfRange),
        DataFusionError::NotImplemented(_) if whole.contains("logical expression WindowFunction") => {
            error!(Windowing, "a window function belongs in the outputs or in ORDER BY; filter on it from a subquery")
        }
        DataFusionError::Plan(_) if whole.contains(crate::govern::STORED_MARK) && whole.contains("GROUP BY") => {
            error!(Grouping, "a write cannot hold an aggregate outside a subquery")
        }
        DataFusionError::Plan(cause)
            if let Some((start, _)) = cause.split_once("\" must appear in the GROUP BY")
                && let Some((_, field)) = start.split_once("column \"") =>
        {
            ungrouped(&without_merged_tables(field))
        }
        DataFusionError::NotImplemented(_) if whole.contains("logical expression AggregateFunction") => {
            error!(Grouping, "an aggregate belongs in the outputs, in HAVING or in ORDER BY")
        }
        DataFusionError::Plan(cause) | DataFusionError::NotImplemented(cause)
            if let Some((_, own)) = LACKING.iter().find(|(words, _)| cause.contains(words)) =>
        {
            error!(NotSupported, "{own}")
        }
        DataFusionError::ArrowError(cause, _) => cause.as_ref().into(),
        DataFusionError::SQL(cause, _) => syntax(cause),
        DataFusionError::SchemaError(cause, _) => match cause.as_ref() {
            SchemaError::FieldNotFound { field, valid_fields } => {
                let hint = suggestion(
                    &field.name,
                    valid_fields.iter().map(|known| shown_name(&known.name)).filter(|name| *name != field.name),
                );
                error!(UnknownField, "field {} does not exist{hint}", shown(&field.flat_name()))
            }
            SchemaError::AmbiguousReference { field } => {
                error!(AmbiguousField, "field {} is ambiguous", shown(&field.name))
            }
            SchemaError::DuplicateQualifiedField { name, .. } | SchemaError::DuplicateUnqualifiedField { name } => {
                error!(
                    AmbiguousField,
                    "field {} appears twice; give the tables or fields different aliases",
                    shown(name)
                )
            }
        },
        DataFusionError::Collection(causes) if !causes.is_empty() => refusal(&causes[0]),
        DataFusionError::NotImplemented(cause) => error!(NotSupported, "{}", tidied(cause)),
        DataFusionError::ResourcesExhausted(cause) => error!(OutOfMemory, "out of memory: {cause}"),
        DataFusionError::Plan(cause) if cause.starts_with("Invalid function") => {
            // DataFusion quotes the name, and then the nearest that it has, however far that is.
            let mut names = cause.split('\'').skip(1).step_by(2);
            let name = names.next().unwrap_or_default();
            error!(UnknownFunction, "function {} does not exist{}", shown(name), suggestion(name, names))
        }
        DataFusionError::Plan(cause) => by_words(cause, Code::BadStatement),
        DataFusionError::Execution(cause) => by_words(cause, Code::BadValue),
        other => by_words(&other.message(), Code::Internal),
    }
}

/// The first line, without the marks that keep output names distinct.
fn tidied(text: &str) -> String {
    without_merged_tables(text.lines().next().unwrap_or_default())
        .replace("Internal error: ", "")
        .replace(crate::output::DISTINCT_MARK, "#")
}
