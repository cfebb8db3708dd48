//! The words and operators of search, which the parser does not know.

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, UnaryOperator};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use quire_index::vector::Metric;
use quire_model::{Result, Type};

use super::grouping::copied;
use super::tokens::is_word;
use super::{bracketed, list, next_name, take};

/// Each operator, and the function that it stands for.
pub(crate) const OPERATORS: [(&str, &str); 6] = [
    ("<->", "vector::euclidean"),
    ("<=>", "vector::cosine_distance"),
    ("<#>", "vector::negative_dot"),
    ("MATCHES", "search::matches"),
    ("MATCHES ANY", "search::matches_any"),
    ("APPROXIMATE", "search::approximate"),
];

/// pgvector's names for the metrics of an index.
pub(crate) const OPERATOR_CLASSES: [(&str, Metric); 3] =
    [("vector_l2_ops", Metric::Euclidean), ("vector_cosine_ops", Metric::Cosine), ("vector_ip_ops", Metric::Dot)];

pub(crate) fn operator_class(metric: Metric) -> &'static str {
    OPERATOR_CLASSES.iter().find(|(_, own)| *own == metric).map_or("", |(name, _)| name)
}

/// Makes one token of each distance operator and of each name such as `search::score`, which would parse as a cast.
/// `APPROXIMATE` becomes an operator between the limit and the effort.
pub(super) fn join(tokens: Vec<TokenWithSpan>) -> Result<Vec<TokenWithSpan>> {
    let (mut joined, mut place) = (Vec::with_capacity(tokens.len()), 0);
    let (mut is_in_limit, mut outer) = (false, Vec::new());
    while place < tokens.len() {
        let ahead = |steps: usize| tokens.get(place + steps).map_or(&Token::EOF, |token| &token.token);
        let operator = |text: &str| Token::CustomBinaryOperator(text.into());
        let is_any = |words: &[&str]| words.iter().any(|word| is_word(ahead(0), word));
        let (token, width) = match (ahead(0), ahead(1), ahead(2), ahead(3)) {
            (Token::Spaceship, ..) => (operator("<=>"), 1),
            (Token::Lt, Token::Arrow, ..) => (operator("<->"), 2),
            (Token::Lt, Token::HashArrow, ..) => (operator("<#>"), 2),
            (family, Token::DoubleColon, Token::Word(function), Token::LParen)
                if is_any(&["vector", "search", "graph", "identity"])
                    && Type::parse(&format!("{}(1)", function.value)).is_err() =>
            {
                (Token::make_word(&format!("{family}::{}", function.value).to_lowercase(), Some('"')), 3)
            }
            (_, next, ..) if is_in_limit && is_any(&["approximate"]) => {
                joined.push(TokenWithSpan::new(operator("APPROXIMATE"), tokens[place].span));
                if is_word(next, "effort") {
                    place += 2;
                    continue;
                }
                (Token::make_keyword("NULL"), 1)
            }
            (token, ..) => {
                match token {
                    Token::LParen => outer.push(std::mem::take(&mut is_in_limit)),
                    Token::RParen => is_in_limit = outer.pop().unwrap_or_default(),
                    _ => {
                        is_in_limit = is_any(&["limit", "offset"])
                            || (is_in_limit
                                && !is_any(&["select", "from", "by", "returning"])
                                && *token != Token::Comma)
                    }
                }
                (token.clone(), 1)
            }
        };
        joined.push(TokenWithSpan::new(token, tokens[place].span.union(&tokens[place + width - 1].span)));
        place += width;
    }
    Ok(joined)
}

/// Whether `[NOT] MATCHES` comes next, and is no alias.
pub(super) fn matches_is_next(parser: &Parser) -> bool {
    let start = usize::from(is_word(&parser.peek_token_ref().token, "not"));
    let after = &parser.peek_nth_token_ref(start + 1).token;
    is_word(&parser.peek_nth_token_ref(start).token, "matches")
        && !matches!(after, Token::Comma | Token::RParen | Token::EOF)
        && !is_word(after, "from")
}

pub(super) fn matches(parser: &mut Parser, text: &Expr, precedence: u8) -> Result<Expr, ParserError> {
    let (is_negated, _, takes_any) = (take(parser, "NOT"), take(parser, "MATCHES"), take(parser, "ANY"));
    let op = BinaryOperator::Custom(if takes_any { "MATCHES ANY" } else { "MATCHES" }.into());
    let test = Expr::BinaryOp { left: copied(text), op, right: parser.parse_subexpr(precedence)?.into() };
    Ok(if is_negated { Expr::UnaryOp { op: UnaryOperator::Not, expr: test.into() } } else { test })
}

/// What follows an analyzer's name.
pub(super) fn filters(parser: &mut Parser) -> Result<Vec<String>> {
    let filter = |parser: &mut Parser| {
        let (name, language) = (next_name(parser)?, bracketed(parser, next_name)?.join(","));
        Ok(if language.is_empty() { name } else { format!("{name}({language})") }.to_lowercase())
    };
    if take(parser, "FILTERS") { list(parser, filter) } else { Ok(Vec::new()) }
}
