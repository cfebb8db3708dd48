//! `SET`, `RESET`, `SHOW` and `set_config`.

use datafusion::sql::sqlparser::ast::{Expr, FunctionArguments, Query, SelectItem, SetExpr};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use quire_model::names::shown;
use quire_model::settings::ISOLATION_LEVELS;
use quire_model::settings::postgres::Setting;
use quire_model::{Result, refuse};

use super::{
    Control, Modes, Statement, identifier, list, name_of, name_parts, plain_argument, take, text_of, transactions,
};
use crate::errors::Refused;

pub(super) fn name(parser: &mut Parser) -> Result<String> {
    let spelt_out = [("TIME ZONE", "timezone"), ("TRANSACTION ISOLATION LEVEL", "transaction_isolation")];
    if let Some((_, name)) = spelt_out.into_iter().find(|(words, _)| take(parser, words)) {
        return Ok(name.into());
    }
    let name = name_parts(&parser.parse_object_name(false).refused()?).join(".").to_lowercase();
    if name.starts_with("datafusion.") {
        refuse!(NotSupported, "DataFusion's own settings cannot be used");
    }
    Ok(name)
}

pub(super) fn set(parser: &mut Parser) -> Result<Statement> {
    if take(parser, "TRANSACTION") {
        return Ok(Statement::Transaction(Control::Set(transactions::modes(parser)?)));
    }
    if take(parser, "SESSION CHARACTERISTICS AS TRANSACTION") {
        let (name, value) = match transactions::modes(parser)? {
            Modes { is_serializable: Some(is_serializable), is_read_only: None } => {
                ("default_transaction_isolation", ISOLATION_LEVELS[usize::from(!is_serializable)].into())
            }
            Modes { is_serializable: None, is_read_only: Some(is_read_only) } => {
                ("default_transaction_read_only", is_read_only.to_string())
            }
            _ => refuse!(NotSupported, "SET SESSION CHARACTERISTICS takes either an isolation level or READ"),
        };
        return Ok(Statement::Set { name: name.into(), value: Some(value), is_local: false });
    }
    let is_local = !take(parser, "SESSION") && take(parser, "LOCAL");
    let name = if take(parser, "NAMES") { "client_encoding".into() } else { self::name(parser)? };
    if !parser.consume_token(&Token::Eq) && !take(parser, "TO") && !["timezone", "client_encoding"].contains(&&*name) {
        if ["role", "authorization"].contains(&name.as_str()) {
            refuse!(NotSupported, "a connection keeps its user; to have another's rights, set act_as");
        }
        return parser.expected("= or TO", parser.peek_token()).refused();
    }
    let values = list(parser, |parser| {
        let (sign, token) = (if parser.consume_token(&Token::Minus) { "-" } else { "" }, parser.next_token());
        match &token.token {
            Token::Number(digits, _) => Ok(Some(format!("{sign}{digits}"))),
            _ if !sign.is_empty() => parser.expected("a number", token).refused(),
            Token::Word(word) if word.keyword == Keyword::DEFAULT => Ok(None),
            Token::Word(word) => Ok(Some(name_of(&word.to_ident(token.span)))),
            other if let Some(text) = text_of(other) => Ok(Some(text)),
            _ => parser.expected("a value", token).refused(),
        }
    })?;
    if values.len() > 1 && Setting::named(&name).is_none() {
        refuse!(BadParameter, "setting {} takes one value", shown(&name));
    }
    let value = values.into_iter().collect::<Option<Vec<_>>>().map(|values| values.join(", "));
    Ok(Statement::Set { name, value, is_local })
}

/// Takes the arguments of each `set_config(name, value, is_local)` that is an output of a query with no other clause,
/// and so is sure to run once. Its value stays in its place.
pub(super) fn take_set_configs(query: &mut Query) -> Vec<[Expr; 3]> {
    let SetExpr::Select(select) = query.body.as_mut() else { return Vec::new() };
    let is_cut = query.limit_clause.is_some() || query.fetch.is_some() || !query.pipe_operators.is_empty();
    if !select.from.is_empty() || select.selection.is_some() || is_cut {
        return Vec::new();
    }
    let taken = |item: &mut SelectItem| {
        let (call, alias) = match &*item {
            SelectItem::UnnamedExpr(Expr::Function(call)) => (call, identifier("set_config")),
            SelectItem::ExprWithAlias { expr: Expr::Function(call), alias } => (call, alias.clone()),
            _ => return None,
        };
        let FunctionArguments::List(given) = &call.args else { return None };
        let plain = |argument| plain_argument(argument).cloned();
        let given = Some(&given.args).filter(|_| name_parts(&call.name) == ["set_config"])?;
        let arguments: [Expr; 3] = given.iter().map(plain).collect::<Option<Vec<_>>>()?.try_into().ok()?;
        *item = SelectItem::ExprWithAlias { expr: arguments[1].clone(), alias };
        Some(arguments)
    };
    select.projection.iter_mut().filter_map(taken).collect()
}
