//! The clauses of time. The parser knows none of them, so they are dealt with on tokens.
//!
//! Those of a table become its arguments, as if it were a function, and so reach the planner wherever a table can
//! stand. [`clauses`] reads them back.

use datafusion::sql::sqlparser::ast::{Expr, TableFunctionArgs, Value};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use quire_model::{Result, refuse};

use super::tokens::is_word;
use super::{expect, parser, plain_argument, take};
use crate::errors::Refused;

const MARK: &str = "\u{1f}time";
const AXES: [(&str, Axis); 3] =
    [("FOR SYSTEM_TIME", Axis::System), ("FOR VALID_TIME", Axis::Valid), ("FOR PORTION OF VALID_TIME", Axis::Portion)];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Axis {
    System,
    Valid,
    /// The valid time that a write acts on.
    Portion,
}

#[derive(Debug, Clone)]
pub enum Span {
    AsOf(Expr),
    AsOfCommit(Expr),
    Between(Box<[Expr; 2]>),
    All,
}

/// Turns each table's clauses into arguments: the mark, and for each clause its axis, its form and two values.
pub(super) fn lift(tokens: Vec<TokenWithSpan>) -> Result<Vec<TokenWithSpan>> {
    if !tokens.iter().any(|token| ["system_time", "valid_time"].iter().any(|word| is_word(&token.token, word))) {
        return Ok(tokens);
    }
    let (mut parser, mut lifted) = (parser(tokens.clone()), Vec::<TokenWithSpan>::new());
    let text = |text: &str| Token::SingleQuotedString(text.into());
    while parser.index() < tokens.len() {
        let (mut arguments, mut seen) = (vec![Token::LParen, text(MARK)], Vec::new());
        while let Some((words, axis)) = AXES.into_iter().find(|(words, _)| take(&mut parser, words)) {
            if seen.contains(&axis) || !follows_table(&lifted) {
                refuse!(Syntax, "syntax error: {words} comes once, after a table's name and before its alias");
            }
            seen.push(axis);
            let (form, values) = form(&mut parser, axis, &tokens)?;
            arguments.extend([Token::Comma, text(words), Token::Comma, text(form)]);
            for value in values.into_iter().chain(std::iter::repeat(vec![Token::make_keyword("NULL")])).take(2) {
                arguments.extend([Token::Comma].into_iter().chain(value));
            }
        }
        if seen.is_empty() {
            lifted.push(parser.next_token());
        } else {
            let span = tokens[parser.index() - 1].span;
            lifted.extend(arguments.into_iter().chain([Token::RParen]).map(|token| TokenWithSpan::new(token, span)));
        }
    }
    Ok(lifted)
}

fn follows_table(before: &[TokenWithSpan]) -> bool {
    let [.., opening, TokenWithSpan { token: Token::Word(_), .. }] = before else { return false };
    matches!(opening.token, Token::Comma | Token::LParen | Token::Period)
        || ["from", "join", "update", "using"].iter().any(|word| is_word(&opening.token, word))
}

/// The words that follow an axis, and the tokens of their values.
fn form(parser: &mut Parser, axis: Axis, tokens: &[TokenWithSpan]) -> Result<(&'static str, Vec<Vec<Token>>)> {
    let value = |parser: &mut Parser| {
        let start = parser.index();
        parser.parse_expr().refused()?;
        Result::<_>::Ok(
            tokens[start..parser.index().min(tokens.len())].iter().map(|token| token.token.clone()).collect(),
        )
    };
    let forms: &[&str] = match axis {
        Axis::System => &["AS OF COMMIT", "AS OF", "FROM", "ALL"],
        Axis::Valid if take(parser, "AS OF COMMIT") => {
            refuse!(Syntax, "syntax error: a commit is a point of system time; write FOR SYSTEM_TIME AS OF COMMIT")
        }
        Axis::Valid => &["AS OF", "FROM", "ALL"],
        Axis::Portion => &["FROM"],
    };
    match forms.iter().find(|form| take(parser, form)) {
        Some(&"ALL") => Ok(("ALL", Vec::new())),
        Some(&"FROM") => Ok(("FROM", vec![value(parser)?, expect(parser, "TO").and_then(|()| value(parser))?])),
        Some(form) => Ok((form, vec![value(parser)?])),
        None => parser.expected(&forms.join(" or "), parser.peek_token()).refused(),
    }
}

/// A table's clauses, or `None` if these are a function's arguments.
pub(crate) fn clauses(arguments: &TableFunctionArgs) -> Option<Vec<(Axis, Span)>> {
    fn text(expr: &Expr) -> Option<&str> {
        let Expr::Value(literal) = expr else { return None };
        if let Value::SingleQuotedString(text) = &literal.value { Some(text) } else { None }
    }
    let values = arguments.args.iter().map(plain_argument).collect::<Option<Vec<_>>>()?;
    let (_, rest) = values.split_first().filter(|(mark, _)| text(mark) == Some(MARK))?;
    let clause = |[axis, form, first, second]: &[&Expr; 4]| {
        let (first, second) = ((*first).clone(), (*second).clone());
        let span = match text(form)? {
            "AS OF" => Span::AsOf(first),
            "AS OF COMMIT" => Span::AsOfCommit(first),
            "FROM" => Span::Between([first, second].into()),
            _ => Span::All,
        };
        Some((AXES.into_iter().find(|(words, _)| Some(*words) == text(axis))?.1, span))
    };
    rest.as_chunks().0.iter().map(clause).collect()
}

/// Takes away the `AS OF x` that ends a statement. Anywhere else, `of` is an alias.
pub(super) fn take_as_of(tokens: &mut Vec<TokenWithSpan>) -> Option<Span> {
    let start = tokens.windows(2).rposition(|pair| is_word(&pair[0].token, "as") && is_word(&pair[1].token, "of"))?;
    let mut rest = parser(tokens[start + 2..].to_vec());
    let span = if take(&mut rest, "COMMIT") { Span::AsOfCommit } else { Span::AsOf };
    let value = rest.parse_expr().ok().filter(|_| rest.peek_token_ref().token == Token::EOF)?;
    tokens.truncate(start);
    Some(span(value))
}

/// Takes away the `UNTIL NEXT` at the end of a statement, or before its `RETURNING`.
pub(super) fn take_until_next(tokens: &mut Vec<TokenWithSpan>) -> bool {
    let is = |place: usize, word| tokens.get(place).is_some_and(|token| is_word(&token.token, word));
    let is_clause =
        |at: &usize| is(*at, "until") && is(at + 1, "next") && (at + 2 == tokens.len() || is(at + 2, "returning"));
    let found = (0..tokens.len()).rev().find(is_clause);
    found.map(|at| tokens.drain(at..at + 2)).is_some()
}
