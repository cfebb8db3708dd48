//! Picks the statement by its first words.

use datafusion::sql::sqlparser::ast::{Query, SetExpr};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use quire_model::names::{shown, suggestion};
use quire_model::{Code, Result, refuse};

use super::tokens::{is_word, likely_fault};
use super::{
    Action, Control, Definition, OnConflict, Select, Source, Span, Statement, Write, definitions, expect, governance,
    list, next_name, next_table, take, times, transactions, writes,
};
use crate::errors::Refused;

const VERBS: [&str; 27] = [
    "select", "with", "values", "from", "insert", "upsert", "update", "delete", "truncate", "define", "create",
    "alter", "drop", "explain", "set", "reset", "discard", "use", "show", "info", "flush", "compact", "wait", "grant",
    "revoke", "purpose", "verify",
];

/// The first words of SQL statements, and of Quire's own, that this build does not run.
const OTHER_VERBS: [&str; 23] = [
    "read",
    "ack",
    "nack",
    "cancel",
    "copy",
    "vacuum",
    "analyze",
    "prepare",
    "execute",
    "deallocate",
    "listen",
    "unlisten",
    "notify",
    "merge",
    "call",
    "do",
    "lock",
    "comment",
    "declare",
    "fetch",
    "close",
    "refresh",
    "table",
];

pub(super) fn parse(text: &str, mut tokens: Vec<TokenWithSpan>) -> Result<(Statement, Option<Span>)> {
    let with_provenance = matches!(&tokens[..], [_, .., with, last] if is_word(&with.token, "with") && is_word(&last.token, "provenance"));
    tokens.truncate(tokens.len() - if with_provenance { 2 } else { 0 });
    let (until_next, as_of) = (times::take_until_next(&mut tokens), times::take_as_of(&mut tokens));
    let (likely, mut parser) = (likely_fault(&tokens), super::parser(tokens));
    let parsed = statement(text, &mut parser, with_provenance).and_then(|mut statement| {
        if parser.peek_token_ref().token != Token::EOF {
            if is_word(&parser.token_at(parser.index().saturating_sub(1)).token, "of") || take(&mut parser, "AS OF") {
                refuse!(Syntax, "syntax error: AS OF comes last, after ORDER BY and LIMIT");
            }
            return parser.expected("the end of the statement", parser.peek_token()).refused();
        }
        if with_provenance && !matches!(statement, Statement::Query(_) | Statement::Explain { .. }) {
            refuse!(Syntax, "WITH PROVENANCE belongs at the end of a SELECT");
        }
        match &mut statement {
            _ if !until_next => {}
            Statement::Write(Write {
                action: Action::Insert { on_conflict: rule @ OnConflict::Replace, .. }, ..
            }) => {
                *rule = OnConflict::ReplaceUntilNext;
            }
            _ => refuse!(Syntax, "UNTIL NEXT belongs at the end of an UPSERT"),
        }
        if as_of.is_some() && !takes_as_of(&statement) {
            refuse!(Syntax, "AS OF ends a query or DEFINE BRANCH; elsewhere, write FOR SYSTEM_TIME after a table");
        }
        Ok((statement, as_of))
    });
    parsed.map_err(|refusal| likely.filter(|_| refusal.code == Code::Syntax).unwrap_or(refusal))
}

fn takes_as_of(statement: &Statement) -> bool {
    matches!(
        statement,
        Statement::Query(_)
            | Statement::Explain { .. }
            | Statement::Fill(_)
            | Statement::Write(Write { action: Action::Insert { source: Source::Query(_), .. }, .. })
            | Statement::Define(Definition::Branch { .. })
    )
}

fn statement(text: &str, parser: &mut Parser, with_provenance: bool) -> Result<Statement> {
    let verb = match &parser.peek_token_ref().token {
        Token::EOF => return Ok(Statement::Empty),
        Token::LParen => "select".to_owned(),
        other => other.to_string().to_lowercase(),
    };
    match verb.as_str() {
        "select" | "with" | "values" | "from" | "insert" | "update" | "delete" => {
            let query = parser.parse_query().refused()?;
            return if is_write(&query) {
                writes::write(*query, false)
            } else {
                Ok(Statement::Query(Select { query, with_provenance }))
            };
        }
        "upsert" => {
            let mut tokens: Vec<_> =
                std::iter::repeat_with(|| parser.next_token()).take_while(|token| token.token != Token::EOF).collect();
            tokens[0].token = Token::make_keyword("INSERT");
            *parser = super::parser(tokens);
            return writes::write(*parser.parse_query().refused()?, true);
        }
        _ => parser.advance_token(),
    }
    Ok(match verb.as_str() {
        "truncate" => writes::truncate(parser)?,
        "define" | "create" => definitions::define(text, parser)?,
        "alter" if take(parser, "CLUSTER") => {
            let adds = take(parser, "ADD") || expect(parser, "REMOVE").map(|()| false)?;
            Statement::ChangeNodes { node: parser.parse_literal_string().refused()?, adds }
        }
        "alter" => Statement::Define(definitions::alter(parser)?),
        "drop" => Statement::Define(definitions::drop(parser)?),
        "explain" => explain(text, parser, with_provenance)?,
        "set" if take(parser, "TRANSACTION") => Statement::Transaction(Control::Set(transactions::modes(parser)?)),
        "set" => set(parser)?,
        "reset" if take(parser, "ALL") => Statement::ResetAll,
        "reset" => Statement::Set { name: setting(parser)?, value: None, is_local: false },
        "discard" => expect(parser, "ALL").map(|()| Statement::ResetAll)?,
        "use" => match ["namespace", "database", "branch"].into_iter().find(|level| take(parser, level)) {
            Some(level) => Statement::Set { name: level.into(), value: Some(next_name(parser)?), is_local: false },
            None => return parser.expected("NAMESPACE, DATABASE or BRANCH", parser.peek_token()).refused(),
        },
        "show" if take(parser, "ALL") => Statement::Show(None),
        "show" if take(parser, "TABLES") => Statement::Info(None),
        "show" => Statement::Show(Some(setting(parser)?)),
        "info" if take(parser, "FOR DATABASE") => Statement::Info(None),
        "info" if take(parser, "FOR TOPIC") || take(parser, "FOR KAFKA") => {
            refuse!(NotSupported, "streams are not supported yet")
        }
        "info" => {
            expect(parser, "FOR TABLE").and_then(|()| next_table(parser)).map(|table| Statement::Info(Some(table)))?
        }
        "grant" | "revoke" => Statement::Define(Definition::Govern(governance::grant(parser, verb == "revoke")?)),
        "verify" => expect(parser, "AUDIT").map(|()| Statement::VerifyAudit)?,
        "purpose" => refuse!(Syntax, "syntax error: PURPOSE comes once, at the very start of a statement"),
        "flush" => Statement::Flush,
        "compact" => Statement::Compact,
        "wait" => expect(parser, "FOR INDEXER").map(|()| Statement::WaitForIndexer)?,
        verb if transactions::VERBS.contains(&verb) => Statement::Transaction(transactions::control(verb, parser)?),
        other if OTHER_VERBS.contains(&other) => refuse!(NotSupported, "{} is not supported yet", other.to_uppercase()),
        other => refuse!(
            Syntax,
            "syntax error: no statement starts with {}{}",
            shown(other),
            suggestion(other, VERBS.iter().chain(&transactions::VERBS))
        ),
    })
}

fn is_write(query: &Query) -> bool {
    matches!(*query.body, SetExpr::Insert(_) | SetExpr::Update(_) | SetExpr::Delete(_))
}

fn explain(text: &str, parser: &mut Parser, with_provenance: bool) -> Result<Statement> {
    let (mut analyze, mut verbose) = (take(parser, "ANALYZE"), take(parser, "VERBOSE"));
    let has_options = ["analyze", "verbose"].iter().any(|option| is_word(&parser.peek_nth_token_ref(1).token, option));
    if has_options {
        let options = super::bracketed(parser, next_name)?;
        (analyze, verbose) = (options.contains(&"analyze".into()), options.contains(&"verbose".into()));
    }
    let is_nested = is_word(&parser.peek_token_ref().token, "explain");
    match (!is_nested).then(|| statement(text, parser, with_provenance)).transpose()? {
        Some(Statement::Query(query)) => Ok(Statement::Explain { query, analyze, verbose }),
        _ => refuse!(NotSupported, "EXPLAIN takes a query"),
    }
}

fn setting(parser: &mut Parser) -> Result<String> {
    let name = super::name_parts(&parser.parse_object_name(false).refused()?).join(".").to_lowercase();
    if name.starts_with("datafusion.") {
        refuse!(NotSupported, "DataFusion's own settings cannot be used");
    }
    Ok(name)
}

fn set(parser: &mut Parser) -> Result<Statement> {
    let is_local = !take(parser, "SESSION") && take(parser, "LOCAL");
    let name = setting(parser)?;
    if !parser.consume_token(&Token::Eq) && !take(parser, "TO") {
        if ["time", "characteristics", "role"].contains(&name.as_str()) {
            refuse!(NotSupported, "SET {} is not supported yet", name.to_uppercase());
        }
        return parser.expected("= or TO", parser.peek_token()).refused();
    }
    let mut values = list(parser, |parser| {
        let (sign, token) = (if parser.consume_token(&Token::Minus) { "-" } else { "" }, parser.next_token());
        match &token.token {
            Token::Word(word) if word.keyword == Keyword::DEFAULT => Ok(None),
            Token::Word(word) => Ok(Some(super::name_of(&word.to_ident(token.span)))),
            Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) | Token::Number(text, _) => {
                Ok(Some(format!("{sign}{text}")))
            }
            _ => parser.expected("a value", token).refused(),
        }
    })?;
    if values.len() > 1 {
        refuse!(BadParameter, "setting {} takes one value", shown(&name));
    }
    Ok(Statement::Set { name, value: values.pop().flatten(), is_local })
}
