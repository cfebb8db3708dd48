//! Text to statements. Statements are one closed enum; whatever does not parse into it is refused here.

mod definitions;
mod derived;
mod dialect;
mod effort;
mod governance;
mod grouping;
pub(crate) mod ignored;
mod options;
mod qualifiers;
mod search;
mod secrets;
mod settings;
mod statements;
mod streams;
mod times;
mod tokens;
mod transactions;
mod tree;
mod wire;
mod writes;

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, Ident, ObjectName, Query, Value, VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
pub use derived::{Derived, Deriving, NewModel};
pub use governance::{Clause, Governing, Making, NewRule, RuleKind};
use quire_model::names::shown;
use quire_model::{Result, limits, refuse};
pub(crate) use search::{OPERATOR_CLASSES, OPERATORS, operator_class};
pub use secrets::without_secrets;
pub use streams::{Feed, NewConsumer, Streaming};
pub use times::Span;
pub(crate) use times::{Axis, clauses};
pub use tokens::{Script, memory_to_parse, split};
pub use transactions::{Control, Modes};
pub use tree::{
    Action, Alteration, Assignments, Definition, Fill, IfExists, IndexKind, OnConflict, Parsed, Select, Source,
    Statement, Subject, Write,
};
pub use wire::{CopyFormat, CopyKind, Wire};

use crate::errors::Refused;

/// Parses exactly one statement, which may end with a semicolon.
pub fn parse(text: &str) -> Result<Parsed> {
    effort::bounded(|| parse_secrets_too(text)).map_err(|refusal| secrets::quoting_none(text, refusal))
}

fn parse_secrets_too(text: &str) -> Result<Parsed> {
    let (mut tokens, parameters) = tokens::read(text)?;
    let purpose = governance::take_purpose(&mut tokens)?;
    let (verb, (wire, rest)) = (statements::verb(&tokens), wire::take_wire(tokens)?);
    let (statement, as_of) = match rest {
        wire::Rest::Tokens(tokens) => statements::parse(text, tokens)?,
        wire::Rest::Statement(statement) => (*statement, None),
    };
    if matches!(wire, Some(Wire::CopyOut(_) | Wire::Declare { .. })) && !matches!(statement, Statement::Query(_)) {
        refuse!(NotSupported, "{verb} takes a query");
    }
    if matches!(statement, Statement::Define(Definition::View { .. } | Definition::Govern(_) | Definition::Stream(_)))
        && !parameters.is_empty()
    {
        refuse!(UnknownParameter, "a definition cannot hold a parameter");
    }
    Ok(Parsed { text: text.into(), statement, purpose, as_of: as_of.map(Arc::new), parameters, verb, wire })
}

fn parser(tokens: Vec<TokenWithSpan>) -> Parser<'static> {
    effort::allow_for(tokens.len());
    // The parser counts a few steps for each level that a user sees.
    Parser::new(&dialect::Quire).with_recursion_limit(4 * limits::NESTING).with_tokens_with_locations(tokens)
}

/// Parses text that the catalog keeps.
fn parse_stored<T>(text: &str, read: impl FnOnce(&mut Parser) -> Result<T>) -> Result<T> {
    effort::bounded(|| {
        let mut parser = parser(tokens::read(text)?.0);
        let parsed = read(&mut parser)?;
        parser.expect_token(&Token::EOF).refused()?;
        Ok(parsed)
    })
}

pub(crate) fn stored_expression(text: &str) -> Result<Expr> {
    parse_stored(text, |parser| parser.parse_expr().refused())
}

pub(crate) fn stored_query(text: &str) -> Result<Box<Query>> {
    parse_stored(text, |parser| parser.parse_query().refused())
}

pub(crate) fn stored_name(text: &str) -> Result<Vec<String>> {
    parse_stored(text, |parser| Ok(name_parts(&parser.parse_object_name(false).refused()?)))
}

/// The parameter's place, if the expression is just one.
pub(crate) fn parameter(expr: &Expr) -> Option<usize> {
    match expr {
        Expr::Nested(inner) => parameter(inner),
        Expr::Value(literal) if let Value::Placeholder(name) = &literal.value => {
            name.strip_prefix('$')?.parse::<usize>().ok()?.checked_sub(1)
        }
        _ => None,
    }
}

/// The text for the catalog to keep. It is read back first, since the parser's printer does not always round-trip.
pub(crate) fn text_to_store<T>(mut node: T, read: fn(&str) -> Result<T>) -> Result<String>
where
    T: VisitMut + PartialEq + std::fmt::Display,
{
    struct Escaped;
    impl VisitorMut for Escaped {
        type Break = ();

        fn pre_visit_expr(&mut self, expr: &mut Expr) -> std::ops::ControlFlow<()> {
            match expr {
                Expr::Value(literal) => match &literal.value {
                    Value::Placeholder(_) => return std::ops::ControlFlow::Break(()),
                    // The printer takes a doubled or backslashed quote to be escaped already.
                    Value::SingleQuotedString(text) if text.contains("''") || text.contains("\\'") => {
                        literal.value = Value::EscapedStringLiteral(text.clone());
                    }
                    _ => {}
                },
                Expr::UnaryOp { expr, .. } if matches!(**expr, Expr::UnaryOp { .. }) => {
                    **expr = Expr::Nested(expr.clone())
                }
                _ => {}
            }
            std::ops::ControlFlow::Continue(())
        }
    }
    if node.visit(&mut Escaped).is_break() {
        refuse!(UnknownParameter, "a definition cannot hold a parameter");
    }
    let text = node.to_string();
    if !read(&text).is_ok_and(|again| again == node) {
        refuse!(
            NotSupported,
            "{} cannot be stored as it is written; add brackets, or spell it another way",
            shown(&text)
        );
    }
    Ok(text)
}

/// An identifier's name: as it is if quoted, and else in lower case.
pub(crate) fn name_of(ident: &Ident) -> String {
    if ident.quote_style.is_some() { ident.value.clone() } else { ident.value.to_ascii_lowercase() }
}

pub(crate) fn identifier(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

pub(crate) fn name_parts(name: &ObjectName) -> Vec<String> {
    name.0.iter().map(|part| part.as_ident().map_or_else(|| part.to_string(), name_of)).collect()
}

/// `None` for a named argument, or a `*`.
pub(crate) fn plain_argument(argument: &FunctionArg) -> Option<&Expr> {
    match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Some(value),
        _ => None,
    }
}

/// The name of a table that may be written to or defined.
fn own_table(name: &ObjectName) -> Result<String> {
    match name_parts(name).as_slice() {
        [table] => Ok(table.clone()),
        [schema, table] if schema == "public" => Ok(table.clone()),
        [schema, _] if schema == "system" => refuse!(Denied, "the tables of schema system are read-only"),
        _ => refuse!(UnknownTable, "table {} does not exist; tables are in schema public", shown(&name.to_string())),
    }
}

/// Takes the next words if they are these, in any letter case. Many of Quire's words are no keywords to the parser.
fn take(parser: &mut Parser, words: &str) -> bool {
    let is_next = |(ahead, word): (usize, &str)| tokens::is_word(&parser.peek_nth_token_ref(ahead).token, word);
    let found = words.split(' ').enumerate().all(is_next);
    words.split(' ').filter(|_| found).for_each(|_| parser.advance_token());
    found
}

fn expect(parser: &mut Parser, words: &str) -> Result<()> {
    if take(parser, words) { Ok(()) } else { parser.expected(words, parser.peek_token()).refused() }
}

fn next_name(parser: &mut Parser) -> Result<String> {
    Ok(name_of(&parser.parse_identifier().refused()?))
}

fn next_table(parser: &mut Parser) -> Result<String> {
    own_table(&parser.parse_object_name(false).refused()?)
}

fn text_of(token: &Token) -> Option<String> {
    match token {
        Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => Some(text.clone()),
        Token::DollarQuotedString(quoted) => Some(quoted.value.clone()),
        _ => None,
    }
}

fn next_text(parser: &mut Parser) -> Result<String> {
    let token = parser.next_token();
    text_of(&token.token).map_or_else(|| parser.expected("a text in single quotes", token).refused(), Ok)
}

fn list<T>(parser: &mut Parser, mut item: impl FnMut(&mut Parser) -> Result<T>) -> Result<Vec<T>> {
    let mut items = vec![item(parser)?];
    while parser.consume_token(&Token::Comma) {
        items.push(item(parser)?);
    }
    Ok(items)
}

/// A list in brackets, which may be empty. Without an opening bracket there is no list.
fn bracketed<T>(parser: &mut Parser, item: impl FnMut(&mut Parser) -> Result<T>) -> Result<Vec<T>> {
    if !parser.consume_token(&Token::LParen) || parser.consume_token(&Token::RParen) {
        return Ok(Vec::new());
    }
    let items = list(parser, item)?;
    parser.expect_token(&Token::RParen).refused()?;
    Ok(items)
}
