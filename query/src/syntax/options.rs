//! PostgreSQL's lists of options: those of `EXPLAIN`, of `VACUUM`, and of a table's or an index's storage.

use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use quire_model::convert::text::boolean;
use quire_model::names::{shown, suggestion};
use quire_model::{Result, refuse};

use super::{Statement, bracketed, list, name_parts, next_name, next_table, take, text_of};
use crate::errors::Refused;

/// PostgreSQL's storage options for a table. `*` stands for any ending.
pub(super) const TABLE_OPTIONS: &[&str] = &[
    "fillfactor",
    "autovacuum_*",
    "vacuum_*",
    "log_autovacuum_min_duration",
    "parallel_workers",
    "toast_tuple_target",
    "user_catalog_table",
    "oids",
];

const VACUUM_OPTIONS: [&str; 15] = [
    "full",
    "freeze",
    "verbose",
    "analyze",
    "analyse",
    "disable_page_skipping",
    "skip_locked",
    "index_cleanup",
    "process_main",
    "process_toast",
    "truncate",
    "parallel",
    "skip_database_stats",
    "only_database_stats",
    "buffer_usage_limit",
];

/// The name of an option of `EXPLAIN` or `VACUUM`, and its value or `on`.
pub(super) fn option(parser: &mut Parser) -> Result<(String, String)> {
    let name = next_name(parser)?;
    if matches!(parser.peek_token_ref().token, Token::Comma | Token::RParen) {
        return Ok((name, "on".into()));
    }
    Ok((name, next_value(parser)))
}

fn next_value(parser: &mut Parser) -> String {
    let value = parser.next_token().token;
    text_of(&value).unwrap_or_else(|| value.to_string())
}

/// It has nothing to do, but is read, so that a statement after a forgotten semicolon is not passed over.
pub(super) fn vacuum(parser: &mut Parser) -> Result<Statement> {
    let options = bracketed(parser, option)?;
    if let Some((name, _)) = options.iter().find(|(name, _)| !VACUUM_OPTIONS.contains(&name.as_str())) {
        refuse!(Syntax, "VACUUM and ANALYZE have no option {}{}", shown(name), suggestion(name, VACUUM_OPTIONS));
    }
    while ["FULL", "FREEZE", "VERBOSE", "ANALYZE", "ANALYSE"].iter().any(|word| take(parser, word)) {}
    if parser.peek_token_ref().token != Token::EOF {
        list(parser, |parser| next_table(parser).and_then(|_| bracketed(parser, next_name)))?;
    }
    Ok(Statement::Empty)
}

/// Such as `WITH (fillfactor = 90)`. They tune PostgreSQL's own storage, and are passed over. Tells if any came.
pub(super) fn storage_options(parser: &mut Parser, word: &str, known: &[&str]) -> Result<bool> {
    if parser.peek_nth_token_ref(1).token != Token::LParen || !take(parser, word) {
        return Ok(false);
    }
    bracketed(parser, |parser| storage_option(parser, known, word != "RESET")).map(|_| true)
}

fn storage_option(parser: &mut Parser, known: &[&str], takes_value: bool) -> Result<()> {
    let name = name_parts(&parser.parse_object_name(false).refused()?).join(".");
    let bare = name.strip_prefix("toast.").filter(|_| known == TABLE_OPTIONS).unwrap_or(name.as_str());
    if !known.iter().any(|option| option.strip_suffix('*').map_or(*option == bare, |start| bare.starts_with(start))) {
        refuse!(BadParameter, "there is no storage option {} here{}", shown(&name), suggestion(&name, known));
    }
    let mut value = "true".to_owned();
    if takes_value && parser.consume_token(&Token::Eq) {
        let _ = parser.consume_token(&Token::Minus);
        value = next_value(parser);
    }
    if boolean(&value).is_none() && !value.eq_ignore_ascii_case("auto") && !value.parse().is_ok_and(f64::is_finite) {
        refuse!(BadParameter, "storage option {} takes a number, true or false, not {}", shown(&name), shown(&value));
    }
    if bare == "oids" && boolean(&value) != Some(false) {
        refuse!(NotSupported, "a table with OIDS is not supported");
    }
    Ok(())
}
