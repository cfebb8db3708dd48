//! Picks the statement by its first words.

use datafusion::sql::sqlparser::ast::{Query, SetExpr};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use quire_model::convert::text::boolean;
use quire_model::names::{shown, suggestion};
use quire_model::{Code, Result, error, refuse};

use super::options::{option, vacuum};
use super::tokens::{is_word, likely_fault};
use super::{
    Action, Definition, OnConflict, Select, Source, Span, Statement, Subject, Write, bracketed, definitions, expect,
    governance, next_name, next_table, settings, streams, take, times, transactions, writes,
};
use crate::errors::Refused;

const VERBS: [&str; 32] = [
    "read", "ack", "nack", "select", "with", "values", "from", "insert", "upsert", "update", "delete", "truncate",
    "define", "create", "alter", "drop", "explain", "set", "reset", "discard", "use", "show", "info", "flush",
    "compact", "wait", "grant", "revoke", "purpose", "verify", "cancel", "backup",
];

/// The first words of SQL statements that Quire does not run.
const OTHER_VERBS: [&str; 10] =
    ["prepare", "execute", "listen", "notify", "merge", "call", "do", "lock", "comment", "table"];

pub(super) fn verb(tokens: &[TokenWithSpan]) -> String {
    let mut words = tokens.iter().take(5).map(|token| token.token.to_string().to_uppercase());
    match words.next().unwrap_or_default().as_str() {
        first @ ("CREATE" | "DEFINE" | "ALTER" | "DROP") => {
            let kind = words.find(|word| !["OR", "REPLACE", "UNIQUE"].contains(&word.as_str())).unwrap_or_default();
            let longer = Some(format!("{kind} {}", words.next().unwrap_or_default()));
            let mut kinds = streams::KINDS.iter().chain([&definitions::MATERIALIZED]);
            let longer = longer.filter(|words| kinds.any(|kind| kind.eq_ignore_ascii_case(words)));
            format!("{} {}", first.replace("DEFINE", "CREATE"), longer.unwrap_or(kind))
        }
        first => first.into(),
    }
}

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
            let mut query = parser.parse_query().refused()?;
            return if is_write(&query) {
                writes::write(*query, false)
            } else {
                Ok(Statement::Query(Select {
                    sets: settings::take_set_configs(&mut query),
                    query,
                    with_provenance,
                    memo: Default::default(),
                }))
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
        "create" if take(parser, "EXTENSION") => extension(parser)?,
        "define" | "create" => definitions::define(text, parser)?,
        "alter" if take(parser, "CLUSTER") => {
            let adds = take(parser, "ADD") || expect(parser, "REMOVE").map(|()| false)?;
            Statement::ChangeNodes { node: parser.parse_literal_string().refused()?, adds }
        }
        "alter" => Statement::Define(definitions::alter(parser)?),
        "drop" => Statement::Define(definitions::drop(parser)?),
        "explain" => explain(text, parser, with_provenance)?,
        "set" => settings::set(parser)?,
        "reset" if take(parser, "ALL") => Statement::ResetAll,
        "reset" => Statement::Set { name: settings::name(parser)?, value: None, is_local: false },
        "discard" if ["PLANS", "SEQUENCES", "TEMP", "TEMPORARY"].iter().any(|word| take(parser, word)) => {
            Statement::Empty
        }
        "discard" => return parser.expected("ALL", parser.peek_token()).refused(),
        "vacuum" | "analyze" | "analyse" => vacuum(parser)?,
        "unlisten" if parser.consume_token(&Token::Mul) => Statement::Empty,
        "unlisten" => next_name(parser).map(|_| Statement::Empty)?,
        "use" => match ["namespace", "database", "branch"].into_iter().find(|level| take(parser, level)) {
            Some(level) => Statement::Set { name: level.into(), value: Some(next_name(parser)?), is_local: false },
            None => return parser.expected("NAMESPACE, DATABASE or BRANCH", parser.peek_token()).refused(),
        },
        "show" if take(parser, "ALL") => Statement::Show(None),
        "show" if take(parser, "TABLES") => Statement::Info(Subject::Database),
        "show" => Statement::Show(Some(settings::name(parser)?)),
        "info" => Statement::Info(expect(parser, "FOR").and_then(|()| subject(parser))?),
        "read" => Statement::Write(streams::read(parser)?),
        "ack" | "nack" => Statement::Write(streams::answer(parser, verb == "ack")?),
        "grant" | "revoke" => Statement::Define(Definition::Govern(governance::grant(parser, verb == "revoke")?)),
        "verify" => expect(parser, "AUDIT").map(|()| Statement::VerifyAudit)?,
        "purpose" => refuse!(Syntax, "syntax error: PURPOSE comes once, at the very start of a statement"),
        "cancel" => Statement::Cancel(expect(parser, "QUERY").and_then(|()| parser.parse_expr().refused())?.into()),
        "backup" if take(parser, "EXCEPT") && !matches!(parser.next_token().token, Token::Placeholder(_)) => {
            refuse!(Syntax, "syntax error: BACKUP EXCEPT takes a parameter")
        }
        "backup" => Statement::Backup,
        "flush" => Statement::Flush,
        "compact" => Statement::Compact,
        "wait" => expect(parser, "FOR INDEXER").map(|()| Statement::WaitForIndexer)?,
        verb if transactions::VERBS.contains(&verb) => Statement::Transaction(transactions::control(verb, parser)?),
        "refresh" => {
            refuse!(NotSupported, "a materialized view follows its tables by itself; WAIT FOR INDEXER waits for that")
        }
        other if OTHER_VERBS.contains(&other) => refuse!(NotSupported, "{} is not supported", other.to_uppercase()),
        other => refuse!(
            Syntax,
            "syntax error: no statement starts with {}{}",
            shown(other),
            suggestion(other, VERBS.iter().chain(&transactions::VERBS))
        ),
    })
}

fn subject(parser: &mut Parser) -> Result<Subject> {
    Ok(if let Some(kind) = streams::take_kind(parser, "CONSUMERS") {
        Subject::Consumers(kind, None)
    } else if let Some(kind) = streams::take_kind(parser, "CONSUMER") {
        Subject::Consumers(kind, Some(next_name(parser)?))
    } else if ["TABLE", "TOPIC", "VIEW", "MATERIALIZED VIEW", "EXTRACTOR", "MENTIONS", "EDGE"]
        .iter()
        .any(|kind| take(parser, kind))
    {
        Subject::Table(next_table(parser)?)
    } else if take(parser, "DATABASE") {
        Subject::Database
    } else {
        let wanted = "DATABASE, TABLE, VIEW, EXTRACTOR, MENTIONS, EDGE, TOPIC, TOPIC CONSUMER or KAFKA CONSUMER";
        return parser.expected(wanted, parser.peek_token()).refused();
    })
}

/// What pgvector adds is always there.
fn extension(parser: &mut Parser) -> Result<Statement> {
    let (_, name) = (take(parser, "IF NOT EXISTS"), next_name(parser)?);
    if name != "vector" {
        refuse!(NotSupported, "extension {} is not supported; only vector is", shown(&name));
    }
    for optional in ["WITH", "SCHEMA public", "CASCADE"] {
        take(parser, optional);
    }
    Ok(Statement::Empty)
}

fn is_write(query: &Query) -> bool {
    matches!(*query.body, SetExpr::Insert(_) | SetExpr::Update(_) | SetExpr::Delete(_))
}

fn explain(text: &str, parser: &mut Parser, with_provenance: bool) -> Result<Statement> {
    let (mut analyze, mut verbose) = (take(parser, "ANALYZE"), take(parser, "VERBOSE"));
    let ahead = &parser.peek_nth_token_ref(1).token;
    let starts_query = *ahead == Token::LParen || VERBS.iter().chain(&OTHER_VERBS).any(|verb| is_word(ahead, verb));
    if !(analyze || verbose || starts_query) {
        for (name, value) in bracketed(parser, option)? {
            let switch = || boolean(&value).ok_or_else(|| error!(Syntax, "{name} is on or off, not {}", shown(&value)));
            match name.as_str() {
                "analyze" | "analyse" => analyze = switch()?,
                "verbose" => verbose = switch()?,
                // They choose among figures of PostgreSQL's own.
                "buffers" | "costs" | "settings" | "summary" | "timing" | "wal" => drop(switch()?),
                "format" if value.eq_ignore_ascii_case("text") => {}
                "format" => refuse!(NotSupported, "the FORMAT of EXPLAIN is always text"),
                _ => refuse!(Syntax, "EXPLAIN has no option {}", shown(&name)),
            }
        }
    }
    let is_nested = is_word(&parser.peek_token_ref().token, "explain");
    match (!is_nested).then(|| statement(text, parser, with_provenance)).transpose()? {
        Some(Statement::Query(query)) => Ok(Statement::Explain { query, analyze, verbose }),
        _ => refuse!(NotSupported, "EXPLAIN takes a query"),
    }
}

#[cfg(test)]
mod tests {
    use crate::syntax::{Statement, parse};

    #[test]
    fn a_field_is_not_taken_for_an_option_of_explain() {
        let parsed = parse("EXPLAIN ANALYZE SELECT verbose FROM t").unwrap();
        assert!(matches!(parsed.statement, Statement::Explain { analyze: true, verbose: false, .. }));
    }

    #[test]
    fn an_option_of_explain_can_be_switched_off() {
        let parsed = parse("EXPLAIN (COSTS off, ANALYZE false, VERBOSE, FORMAT TEXT) (SELECT 1)").unwrap();
        assert!(matches!(parsed.statement, Statement::Explain { analyze: false, verbose: true, .. }));
    }
}
