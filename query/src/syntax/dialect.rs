//! PostgreSQL's dialect, with `|>`, `?` and `MATCHES`, and without user-made operators.

use std::any::TypeId;

use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::dialect::{Dialect, PostgreSqlDialect, Precedence};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::{effort, grouping, search};

#[derive(Debug)]
pub(super) struct Quire;

const POSTGRES: PostgreSqlDialect = PostgreSqlDialect {};

macro_rules! supports {
    ($($feature:ident)*) => { $(fn $feature(&self) -> bool { true })* };
}

impl Dialect for Quire {
    /// Much of the parser asks which dialect it has, and not what the dialect supports.
    fn dialect(&self) -> TypeId {
        POSTGRES.dialect()
    }

    fn is_delimited_identifier_start(&self, ch: char) -> bool {
        ch == '"'
    }

    fn is_identifier_start(&self, ch: char) -> bool {
        ch.is_alphabetic() || ch == '_'
    }

    fn is_identifier_part(&self, ch: char) -> bool {
        ch.is_alphanumeric() || ch == '_' || ch == '$'
    }

    fn is_reserved_for_identifier(&self, keyword: Keyword) -> bool {
        POSTGRES.is_reserved_for_identifier(keyword)
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        search::matches_is_next(parser)
            .then(|| Ok(self.prec_value(Precedence::Like)))
            .or_else(|| grouping::precedence(parser))
            .or_else(|| POSTGRES.get_next_precedence(parser))
    }

    /// A bare `WHEN` is no name, as in PostgreSQL. The limit on an expression's length relies on that.
    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        effort::count_try();
        let is_bare = parser.peek_keyword(Keyword::WHEN) && parser.get_current_token().token != Token::Period;
        is_bare.then(|| parser.expected("an expression", parser.peek_token())).or_else(|| grouping::prefix(parser))
    }

    /// The parser asks this at the start of each `SELECT`.
    fn supports_from_first_select(&self) -> bool {
        effort::count_try();
        true
    }

    fn parse_infix(&self, parser: &mut Parser, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
        search::matches_is_next(parser)
            .then(|| search::matches(parser, left, precedence))
            .or_else(|| grouping::infix(parser, left, precedence))
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        POSTGRES.prec_value(precedence)
    }

    supports! {
        allow_extract_custom allow_extract_single_quotes supports_array_typedef_with_brackets
        supports_bitwise_shift_operators supports_comma_separated_trim supports_dictionary_syntax
        supports_filter_during_aggregation supports_group_by_expr
        supports_insert_table_alias supports_interval_options supports_nested_comments supports_notnull_operator
        supports_numeric_literal_underscores supports_pipe_operator supports_select_wildcard_except
        supports_select_wildcard_exclude supports_select_wildcard_replace supports_string_escape_constant
        supports_window_clause_named_window_reference supports_window_function_null_treatment_arg
    }
}
