//! `DEFINE`, `CREATE`, `ALTER` and `DROP`. `DEFINE` and `CREATE` are the same word.

use datafusion::sql::sqlparser::ast::{ColumnOption, DataType, Expr, GeneratedAs, Query, SetExpr};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use quire_index::vector::Metric;
use quire_model::catalog::Level;
use quire_model::names::{shown, suggestion};
use quire_model::{Field, FieldId, Result, Type, error, refuse};
use quire_proto::Analyzer;

use super::options::{TABLE_OPTIONS, storage_options};
use super::tokens::{is_word, offsets};
use super::{
    Alteration, Definition, Fill, IfExists, IndexKind, Making, Statement, bracketed, derived, expect, governance, list,
    next_name, next_table, search, stored_expression, streams, take, text_to_store,
};
use crate::errors::Refused;

const KINDS: [&str; 10] =
    ["namespace", "database", "branch", "table", "collection", "field", "view", "index", "analyzer", "topic"];
pub(super) const MATERIALIZED: &str = "materialized view";
const OTHER_KINDS: [&str; 12] = [
    "external",
    "schema",
    "sequence",
    "function",
    "procedure",
    "trigger",
    "type",
    "extension",
    "temp",
    "temporary",
    "unlogged",
    "domain",
];
/// Other dialects' options for a field, which the parser would take and then forget.
const FOREIGN_OPTIONS: [&str; 6] = ["AUTO_INCREMENT", "AUTOINCREMENT", "IDENTITY", "ASC", "DESC", "ON UPDATE"];

fn kind(parser: &mut Parser) -> Result<&'static str> {
    if let Some(kind) = streams::KINDS.into_iter().chain([MATERIALIZED]).find(|kind| take(parser, kind)) {
        return Ok(kind);
    }
    let word = parser.next_token().token.to_string().to_lowercase();
    let kinds = KINDS.into_iter().chain(governance::KINDS).chain(derived::KINDS);
    match kinds.clone().find(|kind| *kind == word) {
        Some(kind) => Ok(kind),
        None if ["consumer", "kafka", "group"].contains(&word.as_str()) => {
            refuse!(Syntax, "syntax error: write CONSUMER GROUP, TOPIC CONSUMER or KAFKA CONSUMER")
        }
        None if OTHER_KINDS.contains(&word.as_str()) => {
            refuse!(NotSupported, "{} is not supported", word.to_uppercase())
        }
        None => {
            refuse!(Syntax, "syntax error: {} is nothing that can be defined{}", shown(&word), suggestion(&word, kinds))
        }
    }
}

fn level(kind: &str) -> Level {
    [Level::Namespace, Level::Branch].into_iter().find(|level| level.word() == kind).unwrap_or(Level::Database)
}

fn one_alteration(table: String, alteration: Alteration) -> Definition {
    Definition::Alter { table, alterations: vec![alteration], if_exists: false }
}

pub(super) fn define(text: &str, parser: &mut Parser) -> Result<Statement> {
    let (replaces, is_unique, kind) = (take(parser, "OR REPLACE"), take(parser, "UNIQUE"), kind(parser)?);
    let is_replaceable =
        ["view", MATERIALIZED, "policy", "mask", "field"].contains(&kind) || derived::KINDS.contains(&kind);
    if (replaces && !is_replaceable) || (is_unique && kind != "index") {
        refuse!(
            NotSupported,
            "only a view, a rule, a model and derived data take OR REPLACE, and only an index UNIQUE"
        );
    }
    let _ = kind == "index" && take(parser, "CONCURRENTLY");
    let if_not_exists = take(parser, "IF NOT EXISTS");
    let if_exists = match (replaces, if_not_exists) {
        (true, true) => refuse!(Syntax, "syntax error: write OR REPLACE or IF NOT EXISTS, not both"),
        (true, _) => IfExists::Replace,
        (_, true) => IfExists::Skip,
        _ => IfExists::Refuse,
    };
    Ok(Statement::Define(match kind {
        "table" | "collection" => {
            let name = next_table(parser)?;
            if kind == "table" && take(parser, "AS") {
                let query = Some(filling(parser)?);
                return Ok(Statement::Fill(Fill {
                    table: name,
                    query,
                    creates: true,
                    if_exists,
                    key: Vec::new(),
                    upserts: false,
                }));
            }
            let parts = bracketed(parser, table_part)?;
            storage_options(parser, "WITH", TABLE_OPTIONS)?;
            Definition::Table { name, is_collection: kind == "collection", parts, if_not_exists }
        }
        "field" => {
            let (name, (), table) = (next_name(parser)?, expect(parser, "ON")?, on_table(parser)?);
            let added = if take(parser, "EMBED") {
                derived::embedding(parser, name, if_exists)?
            } else if replaces {
                refuse!(NotSupported, "of fields, only one that is defined with EMBED takes OR REPLACE");
            } else {
                expect(parser, "TYPE").and_then(|()| field(parser, name, if_not_exists))?
            };
            one_alteration(table, added)
        }
        "view" | MATERIALIZED => {
            let (name, columns, ()) = (next_table(parser)?, bracketed(parser, next_name)?, expect(parser, "AS")?);
            let (mut offset, start) = (offsets(text), parser.peek_token_ref().span.start);
            parser.parse_query().refused()?;
            let end = parser.token_at(parser.index() - 1).span.end;
            let (query, is_materialized) = (text[offset(start)..offset(end)].into(), kind == MATERIALIZED);
            let _ = is_materialized && take(parser, "WITH DATA");
            Definition::View { name, columns, query, is_materialized, if_exists }
        }
        _ if derived::KINDS.contains(&kind) => Definition::Derive(derived::define(parser, kind, if_exists)?),
        "branch" => {
            let (name, source) = (next_name(parser)?, take(parser, "FROM").then(|| next_name(parser)).transpose()?);
            Definition::Branch { name, source, if_not_exists }
        }
        _ if governance::KINDS.contains(&kind) => Definition::Govern(governance::define(parser, kind, if_exists)?),
        "topic" => Definition::Stream(streams::topic(parser, if_not_exists)?),
        _ if streams::KINDS.contains(&kind) => Definition::Stream(streams::define(parser, kind, if_not_exists)?),
        "index" => index(parser, is_unique, if_not_exists)?,
        "analyzer" => {
            Definition::Analyzer { name: next_name(parser)?, filters: search::filters(parser)?, if_not_exists }
        }
        container => Definition::Container { level: level(container), name: next_name(parser)?, if_not_exists },
    }))
}

/// `query [WITH [NO] DATA]`.
fn filling(parser: &mut Parser) -> Result<Box<Query>> {
    let query = parser.parse_query().refused()?;
    if take(parser, "WITH DATA") || !take(parser, "WITH NO DATA") {
        return Ok(query);
    }
    let mut empty = super::stored_query("SELECT 1 LIMIT 0")?;
    *empty.body = SetExpr::Query(query);
    Ok(empty)
}

/// The table after `ON`, which may be written `ON TABLE t`.
pub(super) fn on_table(parser: &mut Parser) -> Result<String> {
    take(parser, "TABLE");
    next_table(parser)
}

fn index(parser: &mut Parser, is_unique: bool, if_not_exists: bool) -> Result<Definition> {
    let name = if take(parser, "ON") {
        None
    } else {
        Some(next_name(parser).and_then(|name| expect(parser, "ON").map(|()| name))?)
    };
    if if_not_exists && name.is_none() {
        refuse!(Syntax, "syntax error: IF NOT EXISTS needs the name of the index");
    }
    let table = on_table(parser)?;
    let method = take(parser, "USING").then(|| next_name(parser)).transpose()?;
    let (fields, of_method) = match method.as_deref() {
        None if take(parser, "FIELDS") => (list(parser, next_name)?, IndexKind::Plain),
        None | Some("btree" | "hash") => (indexed_fields(parser)?, IndexKind::Plain),
        Some("bm25") => (indexed_fields(parser)?, IndexKind::Text),
        Some("hnsw" | "ivfflat") => vector_field(parser)?,
        Some(other) => refuse!(NotSupported, "index method {} is not supported; use btree, hnsw or bm25", shown(other)),
    };
    let options: &[&str] = match method.as_deref() {
        Some("bm25") => &[],
        Some("hnsw") => &["m", "ef_construction"],
        Some("ivfflat") => &["lists"],
        _ => &["fillfactor", "deduplicate_items"],
    };
    storage_options(parser, "WITH", options)?;
    if let Some(word) = ["WHERE", "INCLUDE", "NULLS"].into_iter().find(|word| take(parser, word)) {
        refuse!(NotSupported, "an index with {word} is not supported");
    }
    let kind = if take(parser, "UNIQUE") || is_unique {
        IndexKind::Unique
    } else if take(parser, "SEARCH") {
        IndexKind::Text
    } else if take(parser, "VECTOR") {
        let metric = Metric::named(&parser.next_token().to_string().to_lowercase());
        IndexKind::Vector(
            metric.ok_or_else(|| error!(Syntax, "syntax error: VECTOR is followed by cosine, euclidean or dot"))?,
        )
    } else {
        of_method
    };
    if of_method != IndexKind::Plain && kind != of_method {
        refuse!(NotSupported, "a text or vector index cannot be unique");
    }
    Ok(one_alteration(table, Alteration::AddIndex { name, fields, kind, if_not_exists }))
}

/// pgvector's `(field operator_class)`.
fn vector_field(parser: &mut Parser) -> Result<(Vec<String>, IndexKind)> {
    let mut metric = None;
    let fields = bracketed(parser, |parser| {
        let field = next_name(parser);
        metric = search::OPERATOR_CLASSES.into_iter().find(|(name, _)| take(parser, name)).map(|(_, metric)| metric);
        let classes = || search::OPERATOR_CLASSES.map(|(name, _)| name).join(", ");
        metric.ok_or_else(|| error!(NotSupported, "a vector index takes a field, and one of {}", classes())).and(field)
    })?;
    Ok((fields, IndexKind::Vector(metric.unwrap_or(Metric::Euclidean))))
}

fn indexed_fields(parser: &mut Parser) -> Result<Vec<String>> {
    let fields = bracketed(parser, |parser| match parser.parse_order_by_expr().refused()?.expr {
        Expr::Identifier(field) => Ok(super::name_of(&field)),
        _ => refuse!(NotSupported, "a key or an index takes fields, not expressions"),
    })?;
    if fields.is_empty() { parser.expected("a list of fields", parser.peek_token()).refused() } else { Ok(fields) }
}

/// A field or a constraint, in a table's brackets or after `ADD`.
pub(super) fn table_part(parser: &mut Parser) -> Result<Alteration> {
    let name = take(parser, "CONSTRAINT").then(|| next_name(parser)).transpose()?;
    let index = |parser: &mut Parser, kind| {
        Ok(Alteration::AddIndex { name: name.clone(), fields: indexed_fields(parser)?, kind, if_not_exists: false })
    };
    if take(parser, "PRIMARY KEY") {
        index(parser, IndexKind::Primary)
    } else if take(parser, "UNIQUE") {
        index(parser, IndexKind::Unique)
    } else if take(parser, "CHECK") {
        let condition = bracketed(parser, |parser| parser.parse_expr().refused())?;
        let Ok([condition]) = <[Expr; 1]>::try_from(condition) else {
            refuse!(Syntax, "CHECK takes one condition in brackets")
        };
        Ok(Alteration::AddCheck { name, condition: text_to_store(condition, stored_expression)? })
    } else if name.is_some() || take(parser, "FOREIGN KEY") || take(parser, "EXCLUDE USING") || take(parser, "LIKE") {
        refuse!(NotSupported, "only PRIMARY KEY, UNIQUE and CHECK constraints are enforced, so no other is accepted")
    } else {
        let (if_not_exists, name) = (take(parser, "IF NOT EXISTS"), next_name(parser)?);
        field(parser, name, if_not_exists)
    }
}

/// A field's type and options.
fn field(parser: &mut Parser, name: String, if_not_exists: bool) -> Result<Alteration> {
    let serial =
        ["serial", "bigserial", "smallserial", "serial4", "serial8"].into_iter().any(|word| take(parser, word));
    let written = if serial { DataType::Int(None) } else { parser.parse_data_type().refused()? };
    let spelling = written.to_string();
    let mut field = Field { serial, not_null: serial, ..Field::new(FieldId(0), &name, Type::parse(&spelling)?) };
    field.max_chars = Type::max_chars(&spelling);
    if spelling.split_once('[').is_some_and(|(item, _)| Type::max_chars(item).is_some()) {
        refuse!(NotSupported, "a length is not enforced on the items of field {}; write text[]", shown(&name));
    }
    let (mut constraints, mut takes_null) = (Vec::new(), false);
    loop {
        if field.analyzer.is_none() && take(parser, "ANALYZER") {
            field.analyzer = Some(Analyzer { name: next_name(parser)?, filters: Vec::new() });
        }
        let constraint = take(parser, "CONSTRAINT").then(|| next_name(parser)).transpose()?;
        let index = |kind| Alteration::AddIndex {
            name: constraint.clone(),
            fields: vec![name.clone()],
            kind,
            if_not_exists: false,
        };
        if let Some(option) = FOREIGN_OPTIONS.into_iter().find(|option| take(parser, option)) {
            refuse!(Syntax, "syntax error: field {} cannot take {option}; one that counts is a serial", shown(&name));
        }
        let start = parser.index();
        match parser.parse_optional_column_option().refused()? {
            None if constraint.is_some() || parser.index() != start => {
                return parser.expected("the rest of the field's option", parser.peek_token()).refused();
            }
            None => break,
            Some(ColumnOption::Null) => takes_null = true,
            Some(ColumnOption::NotNull) => field.not_null = true,
            Some(ColumnOption::Default(_)) if field.default.is_some() => {
                refuse!(Syntax, "field {} has more than one default", shown(&name))
            }
            Some(ColumnOption::Default(value)) => field.default = Some(text_to_store(value, stored_expression)?),
            Some(ColumnOption::PrimaryKey(key)) if key.characteristics.is_none() => {
                constraints.push(index(IndexKind::Primary))
            }
            Some(ColumnOption::Unique(key)) if key.characteristics.is_none() => {
                constraints.push(index(IndexKind::Unique))
            }
            Some(ColumnOption::Check(check)) if check.enforced != Some(false) => {
                let condition = text_to_store(*check.expr, stored_expression)?;
                constraints.push(Alteration::AddCheck { name: constraint, condition });
            }
            Some(ColumnOption::Generated {
                generated_as: GeneratedAs::ByDefault,
                sequence_options,
                generation_expr: None,
                ..
            }) if field.ty == Type::Int && sequence_options.as_ref().is_none_or(Vec::is_empty) => {
                (field.serial, field.not_null) = (true, true);
            }
            Some(other) => refuse!(
                NotSupported,
                "{} on field {} is not enforced, so it is not accepted",
                shown(&other.to_string()),
                shown(&name)
            ),
        }
    }
    if takes_null && field.not_null {
        refuse!(Syntax, "field {} is declared NULL, and also NOT NULL or serial", shown(&name));
    }
    if field.serial && field.default.is_some() {
        refuse!(BadDefinition, "field {} is serial, and cannot have a default too", shown(&name));
    }
    Ok(Alteration::AddField { field, constraints, if_not_exists })
}

pub(super) fn alter(parser: &mut Parser) -> Result<Definition> {
    let (kind, if_exists) = (kind(parser)?, take(parser, "IF EXISTS"));
    if ["user", "role"].contains(&kind) {
        let name = next_name(parser)?;
        return governance::principal(parser, name, kind == "role", Making::Alter { if_exists })
            .map(Definition::Govern);
    }
    if let Some(kind) = streams::consumer_kind(kind) {
        return streams::switch(parser, kind, if_exists).map(Definition::Stream);
    }
    if ["collection", "topic", "edge"].contains(&kind) {
        refuse!(NotSupported, "ALTER {} is not supported; write ALTER TABLE", kind.to_uppercase());
    }
    if kind != "table" {
        refuse!(NotSupported, "only a table, a consumer, a user and a role can be altered");
    }
    let (_, table) = (take(parser, "ONLY"), next_table(parser)?);
    if let Some(switch) = governance::switch(parser, &table, if_exists) {
        return Ok(Definition::Govern(switch));
    }
    Ok(Definition::Alter { table, alterations: list(parser, alteration)?, if_exists })
}

fn alteration(parser: &mut Parser) -> Result<Alteration> {
    // `FIELD` can itself be a field's name, which is then not followed by two more words.
    let column = |parser: &mut Parser| {
        let is_name = matches!(parser.peek_nth_token_ref(1).token, Token::EOF | Token::Comma)
            || is_word(&parser.peek_nth_token_ref(1).token, "to");
        let _ = take(parser, "COLUMN")
            || (!is_name && Type::parse(&parser.peek_nth_token_ref(1).to_string()).is_err() && take(parser, "FIELD"));
    };
    if take(parser, "ADD") {
        column(parser);
        table_part(parser)
    } else if take(parser, "DROP CONSTRAINT") {
        Ok(Alteration::DropConstraint { if_exists: take(parser, "IF EXISTS"), name: next_name(parser)? })
    } else if take(parser, "DROP") {
        column(parser);
        let dropped = Alteration::DropField { if_exists: take(parser, "IF EXISTS"), name: next_name(parser)? };
        let _ = take(parser, "RESTRICT") || take(parser, "CASCADE");
        Ok(dropped)
    } else if take(parser, "RENAME TO") {
        next_table(parser).map(Alteration::Rename)
    } else if take(parser, "RENAME CONSTRAINT") {
        let (from, (), to) = (next_name(parser)?, expect(parser, "TO")?, next_name(parser)?);
        Ok(Alteration::RenameConstraint { from, to })
    } else if storage_options(parser, "SET", TABLE_OPTIONS)? || storage_options(parser, "RESET", TABLE_OPTIONS)? {
        Ok(Alteration::StorageOptions)
    } else if take(parser, "RENAME") {
        column(parser);
        let (from, (), to) = (next_name(parser)?, expect(parser, "TO")?, next_name(parser)?);
        Ok(Alteration::RenameField { from, to })
    } else if take(parser, "ALTER") {
        column(parser);
        field_alteration(next_name(parser)?, parser)
    } else {
        parser.expected("ADD, DROP, RENAME or ALTER", parser.peek_token()).refused()
    }
}

fn field_alteration(field: String, parser: &mut Parser) -> Result<Alteration> {
    if take(parser, "SET NOT NULL") {
        Ok(Alteration::SetNotNull { field, not_null: true })
    } else if take(parser, "DROP NOT NULL") {
        Ok(Alteration::SetNotNull { field, not_null: false })
    } else if take(parser, "SET DEFAULT") {
        Ok(Alteration::SetDefault {
            field,
            default: Some(text_to_store(parser.parse_expr().refused()?, stored_expression)?),
        })
    } else if take(parser, "SET ANALYZER") {
        Ok(Alteration::SetAnalyzer { field, analyzer: Some(next_name(parser)?) })
    } else if take(parser, "DROP ANALYZER") {
        Ok(Alteration::SetAnalyzer { field, analyzer: None })
    } else if take(parser, "DROP DEFAULT") {
        Ok(Alteration::SetDefault { field, default: None })
    } else {
        refuse!(
            NotSupported,
            "only a field's default, analyzer and NOT NULL can be altered; for another type, add a new field"
        )
    }
}

pub(super) fn drop(parser: &mut Parser) -> Result<Definition> {
    let (kind, if_exists) = (kind(parser)?, take(parser, "IF EXISTS"));
    Ok(match kind {
        "model" => Definition::DropModel { name: next_name(parser)?, if_exists },
        "table" | "collection" | "view" | "topic" | MATERIALIZED | "extractor" | "mentions" | "edge" => {
            let (names, cascade) = (list(parser, next_table)?, !take(parser, "RESTRICT") && take(parser, "CASCADE"));
            Definition::DropRelations { names, kind, if_exists, cascade }
        }
        "field" => {
            let (name, ()) = (next_name(parser)?, expect(parser, "ON")?);
            Definition::Alter {
                table: on_table(parser)?,
                alterations: vec![Alteration::DropField { name, if_exists }],
                if_exists,
            }
        }
        _ if streams::KINDS.contains(&kind) => Definition::Stream(streams::drop(parser, kind, if_exists)?),
        "analyzer" => Definition::DropAnalyzer { name: next_name(parser)?, if_exists },
        "index" => match (next_name(parser)?, take(parser, "ON")) {
            (name, true) => Definition::Alter {
                table: on_table(parser)?,
                alterations: vec![Alteration::DropIndex { name, if_exists }],
                if_exists,
            },
            (name, false) => Definition::DropIndex { name, if_exists },
        },
        _ if governance::KINDS.contains(&kind) => Definition::Govern(governance::drop(parser, kind, if_exists)?),
        container => Definition::DropContainer { level: level(container), name: next_name(parser)?, if_exists },
    })
}
