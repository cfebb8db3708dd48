//! Groups operands and operators as PostgreSQL does, wherever the parser would group them otherwise.
//!
//! Each tree that is made here prints as text that parses to the same tree, so the catalog can keep it.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Expr, UnaryOperator, Value, visit_expressions};
use datafusion::sql::sqlparser::dialect::{Dialect, Precedence};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::dialect::Quire;
use super::tokens::is_word;
use super::{effort, take};

/// Above every operator, so that an operand which is read at this level takes none.
const TIGHTEST: u8 = u8::MAX;

/// How tightly the token that follows an operand binds.
pub(super) fn precedence(parser: &Parser) -> Option<Result<u8, ParserError>> {
    let level = match &parser.peek_token_ref().token {
        Token::Tilde
        | Token::TildeAsterisk
        | Token::ExclamationMarkTilde
        | Token::ExclamationMarkTildeAsterisk
        | Token::DoubleTilde
        | Token::DoubleTildeAsterisk
        | Token::ExclamationMarkDoubleTilde
        | Token::ExclamationMarkDoubleTildeAsterisk => Precedence::PgOther,
        // The parser would take it for an alias.
        Token::SingleQuotedString(_) => return Some(parser.expected("an operator or a comma", parser.peek_token())),
        word if is_word(word, "isnull") => Precedence::Is,
        _ => return None,
    };
    Some(Ok(Quire.prec_value(level)))
}

pub(super) fn prefix(parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
    let [first, second, third] = parser.peek_tokens_ref::<3>().map(|next| &next.token);
    match (first, second) {
        (Token::Minus, _) => Some(signed(parser, UnaryOperator::Minus)),
        (Token::Plus, _) => Some(signed(parser, UnaryOperator::Plus)),
        (Token::SingleQuotedString(_), Token::SingleQuotedString(_)) => Some(Ok(continued_text(parser))),
        // No literal goes on like this, so it is a field's name.
        (_, Token::Plus | Token::Minus | Token::LBracket | Token::Word(_)) if is_word(first, "interval") => {
            Some(parser.parse_identifier().map(Expr::Identifier))
        }
        _ if is_word(first, "not") && is_word(second, "exists") && *third == Token::LParen => Some(not_exists(parser)),
        _ => None,
    }
}

pub(super) fn infix(parser: &mut Parser, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
    if precedence == TIGHTEST {
        None
    } else if precedence > Quire.prec_value(Precedence::Like) && ends_with_escape(left) {
        Some(parser.expected("only a literal after ESCAPE", parser.peek_token()))
    } else if precedence == Quire.prec_value(Precedence::Eq) && compares_with_rows(parser) {
        // The closing bracket ends the comparison. The parser comes back here with this level, and then goes its own way.
        Some(parser.parse_infix(*copied(left), TIGHTEST))
    } else if take(parser, "ISNULL") {
        Some(Ok(Expr::IsNull(copied(left))))
    } else if take(parser, "IS DISTINCT FROM") {
        Some(parser.parse_subexpr(precedence).map(|right| Expr::IsDistinctFrom(copied(left), right.into())))
    } else if take(parser, "IS NOT DISTINCT FROM") {
        Some(parser.parse_subexpr(precedence).map(|right| Expr::IsNotDistinctFrom(copied(left), right.into())))
    } else {
        None
    }
}

/// A sign binds more tightly than `^` and `AT TIME ZONE`.
fn signed(parser: &mut Parser, op: UnaryOperator) -> Result<Expr, ParserError> {
    parser.advance_token();
    Ok(Expr::UnaryOp { op, expr: parser.parse_subexpr(Quire.prec_value(Precedence::AtTz))?.into() })
}

/// Texts in quotes are one text if each starts on a later line than the one before it ends.
fn continued_text(parser: &mut Parser) -> Expr {
    let (mut text, mut span, mut last_line) = (String::new(), parser.peek_token_ref().span, None);
    while let TokenWithSpan { token: Token::SingleQuotedString(part), span: place } = parser.peek_token_ref()
        && last_line.is_none_or(|line: u64| line < place.start.line)
    {
        text.push_str(part);
        (span, last_line) = (span.union(place), Some(place.end.line));
        parser.advance_token();
    }
    Expr::Value(Value::SingleQuotedString(text).with_span(span))
}

/// This `NOT` binds as loosely as any other.
fn not_exists(parser: &mut Parser) -> Result<Expr, ParserError> {
    parser.advance_token();
    Ok(match parser.parse_subexpr(Quire.prec_value(Precedence::UnaryNot))? {
        Expr::Exists { subquery, negated: false } => Expr::Exists { subquery, negated: true },
        test => Expr::UnaryOp { op: UnaryOperator::Not, expr: test.into() },
    })
}

/// The tree holds only a literal there, so an operator that belongs to the escape would apply to the whole test.
fn ends_with_escape(expr: &Expr) -> bool {
    matches!(
        expr,
        Expr::Like { escape_char: Some(_), .. }
            | Expr::ILike { escape_char: Some(_), .. }
            | Expr::SimilarTo { escape_char: Some(_), .. }
    )
}

/// Whether the next operator is followed by `ANY`, `SOME` or `ALL`, and a subquery.
fn compares_with_rows(parser: &Parser) -> bool {
    let [_, quantifier, bracket, start] = parser.peek_tokens_ref::<4>().map(|next| &next.token);
    *bracket == Token::LParen
        && ["any", "some", "all"].iter().any(|word| is_word(quantifier, word))
        && ["select", "with"].iter().any(|word| is_word(start, word))
}

/// The parser only lends the left operand. A chain copies it at each link, so the copy counts as effort.
pub(super) fn copied(left: &Expr) -> Box<Expr> {
    let _ = visit_expressions(left, |_| {
        effort::count_try();
        ControlFlow::<()>::Continue(())
    });
    Box::new(left.clone())
}
