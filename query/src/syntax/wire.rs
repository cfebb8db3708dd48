//! The statements that act on a connection of the Postgres wire: `COPY`, cursors, and dropping prepared statements.
//!
//! Each is a plain statement, which runs like any other, and a part that is left to the door.

use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use quire_model::convert::text;
use quire_model::names::shown;
use quire_model::{Result, error, refuse};

use super::tokens::is_word;
use super::{Fill, Statement, bracketed, expect, name_of, next_name, own_table, parser, take};
use crate::errors::Refused;

#[derive(Debug, Clone, PartialEq)]
pub enum Wire {
    /// With no fields named, those that `*` gives.
    CopyIn {
        fields: Vec<String>,
        format: CopyFormat,
    },
    CopyOut(CopyFormat),
    Declare {
        cursor: String,
        outlasts_transaction: bool,
    },
    /// With no count, all rows. `MOVE` is a fetch that sends none.
    Fetch {
        cursor: String,
        count: Option<u64>,
        sends: bool,
    },
    /// With no name, all of them.
    Close(Option<String>),
    Deallocate(Option<String>),
    DiscardAll,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CopyKind {
    Text,
    Csv,
    Binary,
}

#[derive(Debug, Clone, PartialEq)]
pub struct CopyFormat {
    pub kind: CopyKind,
    pub delimiter: u8,
    pub null: String,
    pub has_header: bool,
    pub quote: u8,
    pub escape: u8,
    pub quotes_all: bool,
}

/// What is left when the door's part has been taken.
pub(super) enum Rest {
    Tokens(Vec<TokenWithSpan>),
    Statement(Box<Statement>),
}

pub(super) fn take_wire(tokens: Vec<TokenWithSpan>) -> Result<(Option<Wire>, Rest)> {
    const VERBS: [&str; 7] = ["copy", "declare", "fetch", "move", "close", "deallocate", "discard"];
    let is_first = |verb: &&str| tokens.first().is_some_and(|first| is_word(&first.token, verb));
    let Some(verb) = VERBS.into_iter().find(is_first) else { return Ok((None, Rest::Tokens(tokens))) };
    let parser = &mut parser(tokens.clone());
    parser.advance_token();
    let one_or_all = |parser: &mut Parser| (!take(parser, "ALL")).then(|| next_name(parser)).transpose();
    let plain = |statement| Rest::Statement(Box::new(statement));
    let (wire, rest) = match verb {
        "copy" => copy(parser, &tokens)?,
        "declare" => return Ok((Some(declare(parser)?), Rest::Tokens(tokens[parser.index()..].into()))),
        "fetch" | "move" => (fetch(parser, verb == "fetch")?, plain(Statement::Empty)),
        "close" => (Wire::Close(one_or_all(parser)?), plain(Statement::Empty)),
        "deallocate" => {
            take(parser, "PREPARE");
            (Wire::Deallocate(one_or_all(parser)?), plain(Statement::Empty))
        }
        _ if take(parser, "ALL") => (Wire::DiscardAll, plain(Statement::ResetAll)),
        _ => return Ok((None, Rest::Tokens(tokens))),
    };
    parser.expect_token(&Token::EOF).refused()?;
    Ok((Some(wire), rest))
}

fn declare(parser: &mut Parser) -> Result<Wire> {
    let cursor = next_name(parser)?;
    while ["ASENSITIVE", "INSENSITIVE", "NO SCROLL"].iter().any(|words| take(parser, words)) {}
    if take(parser, "SCROLL") || take(parser, "BINARY") {
        refuse!(NotSupported, "a cursor only moves forward, and its format is the one that FETCH is bound with");
    }
    expect(parser, "CURSOR")?;
    let outlasts_transaction = !take(parser, "WITHOUT HOLD") && take(parser, "WITH HOLD");
    expect(parser, "FOR").map(|()| Wire::Declare { cursor, outlasts_transaction })
}

fn fetch(parser: &mut Parser, sends: bool) -> Result<Wire> {
    let backwards = ["PRIOR", "FIRST", "LAST", "ABSOLUTE", "RELATIVE", "BACKWARD"];
    if backwards.iter().any(|word| take(parser, word)) || parser.consume_token(&Token::Minus) {
        refuse!(NotSupported, "a cursor only moves forward: by NEXT, FORWARD, a count or ALL");
    }
    let _ = take(parser, "NEXT") || take(parser, "FORWARD");
    let count = match parser.peek_token_ref().token {
        Token::Number(..) => Some(parser.parse_literal_uint().refused()?),
        _ => (!take(parser, "ALL")).then_some(1),
    };
    let _ = take(parser, "FROM") || take(parser, "IN");
    Ok(Wire::Fetch { cursor: next_name(parser)?, count, sends })
}

fn copy(parser: &mut Parser, tokens: &[TokenWithSpan]) -> Result<(Wire, Rest)> {
    let no_file =
        || error!(NotSupported, "COPY takes FROM STDIN or TO STDOUT, and no file of the server's; try \\copy");
    let query = if parser.consume_token(&Token::LParen) {
        let mut depth = 0;
        let closes = |token: &TokenWithSpan| {
            depth += i32::from(token.token == Token::LParen) - i32::from(token.token == Token::RParen);
            depth == 0
        };
        let width = tokens[1..].iter().position(closes).ok_or_else(|| error!(Syntax, "a bracket is never closed"))?;
        (0..width).for_each(|_| parser.advance_token());
        tokens[2..=width].to_vec()
    } else {
        let (name, end) = (parser.parse_object_name(false).refused()?, parser.index());
        let fields = bracketed(parser, next_name)?;
        if take(parser, "FROM") {
            take(parser, "STDIN").then_some(()).ok_or_else(no_file)?;
            let (table, (format, upserts)) = (own_table(&name)?, options(parser, true)?);
            let fill = Statement::Fill(Fill::appending(table, upserts));
            return Ok((Wire::CopyIn { fields, format }, Rest::Statement(fill.into())));
        }
        let named = fields.iter().flat_map(|field| [Token::Comma, Token::make_word(field, Some('"'))]);
        let outputs = named.skip(1).chain(fields.is_empty().then_some(Token::Mul));
        let head = [Token::make_keyword("SELECT")].into_iter().chain(outputs).chain([Token::make_keyword("FROM")]);
        head.map(TokenWithSpan::wrap).chain(tokens[1..end].iter().cloned()).collect()
    };
    expect(parser, "TO")?;
    take(parser, "STDOUT").then_some(()).ok_or_else(no_file)?;
    Ok((Wire::CopyOut(options(parser, false)?.0), Rest::Tokens(query)))
}

/// An option's name, and its value or `on`.
fn option(parser: &mut Parser, is_bracketed: bool) -> Result<(String, String)> {
    let name = if take(parser, "FORCE QUOTE") { "force_quote".into() } else { next_name(parser)? };
    take(parser, "AS");
    let next = parser.peek_token();
    let value = match next.token {
        Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) | Token::Number(text, _) => text,
        Token::Word(word) if is_bracketed => name_of(&word.to_ident(next.span)),
        Token::Mul => "*".into(),
        Token::LParen => refuse!(NotSupported, "no option of COPY takes a list of fields"),
        _ => return Ok((name, "on".into())),
    };
    parser.advance_token();
    Ok((name, value))
}

/// In brackets, or in the older form without. Also says whether the rows are upserted.
fn options(parser: &mut Parser, is_in: bool) -> Result<(CopyFormat, bool)> {
    take(parser, "WITH");
    let mut given = bracketed(parser, |parser| option(parser, true))?;
    while matches!(parser.peek_token_ref().token, Token::Word(_)) {
        if take(parser, "WHERE") {
            refuse!(NotSupported, "COPY takes no WHERE");
        }
        given.push(option(parser, false)?);
    }
    let (mut kind, mut null, mut marks) = (CopyKind::Text, None, [None; 3]);
    let (mut has_header, mut quotes_all, mut upserts) = (false, false, false);
    let mut named = Vec::<String>::new();
    for (name, value) in given {
        let subject = if ["csv", "binary"].contains(&name.as_str()) { "format".to_owned() } else { name.clone() };
        if named.contains(&subject) {
            refuse!(Syntax, "COPY's {subject} is given twice");
        }
        named.push(subject);
        let wanted = |what: &str| error!(BadParameter, "COPY's {name} is {what}, not {}", shown(&value));
        let switch = || text::boolean(&value).ok_or_else(|| wanted("on or off"));
        let mark = ["delimiter", "quote", "escape"].iter().position(|mark| *mark == name);
        match (name.as_str(), value.to_lowercase().as_str(), value.as_bytes()) {
            ("format", "text", _) => kind = CopyKind::Text,
            ("format", "csv", _) | ("csv", "on", _) => kind = CopyKind::Csv,
            ("format", "binary", _) | ("binary", "on", _) => kind = CopyKind::Binary,
            ("format", ..) => return Err(wanted("text, csv or binary")),
            (_, _, [byte]) if let Some(mark) = mark.filter(|_| !b"\r\n".contains(byte)) => marks[mark] = Some(*byte),
            _ if mark.is_some() => return Err(wanted("one ASCII character, and no line end")),
            ("null", ..) => null = Some(value),
            ("header", header, _) if header != "match" => has_header = switch()?,
            ("upsert", ..) => upserts = switch()?,
            ("freeze", ..) => drop(switch()?),
            ("force_quote", "*", _) => quotes_all = true,
            ("encoding", "utf8" | "utf-8" | "unicode", _) | ("on_error", "stop", _) => {}
            _ => refuse!(NotSupported, "COPY does not take the option {} as {}", shown(&name), shown(&value)),
        }
    }
    for name in &named {
        let needed = match name.as_str() {
            "upsert" | "freeze" | "on_error" if !is_in => "FROM STDIN",
            "force_quote" if is_in => "TO STDOUT",
            "quote" | "escape" | "force_quote" if kind != CopyKind::Csv => "FORMAT csv",
            "delimiter" | "null" if kind == CopyKind::Binary => "FORMAT text or csv",
            "header" if has_header && kind == CopyKind::Binary => "FORMAT text or csv",
            _ => continue,
        };
        refuse!(NotSupported, "COPY takes {name} only with {needed}");
    }
    let (delimiter, usual_null) = if kind == CopyKind::Csv { (b',', "") } else { (b'\t', "\\N") };
    let (delimiter, quote) = (marks[0].unwrap_or(delimiter), marks[1].unwrap_or(b'"'));
    let null: String = null.unwrap_or_else(|| usual_null.into());
    let is_taken = match kind {
        CopyKind::Csv => delimiter == quote || null.as_bytes().contains(&quote),
        _ => matches!(delimiter, b'\\' | b'.' | b'a'..=b'z' | b'0'..=b'9'),
    };
    if is_taken || null.bytes().any(|byte| [delimiter, b'\r', b'\n'].contains(&byte)) {
        refuse!(BadParameter, "COPY's delimiter, quote and NULL text could not be told from each other or from data");
    }
    let escape = marks[2].unwrap_or(quote);
    Ok((CopyFormat { kind, delimiter, null, has_header, quote, escape, quotes_all }, upserts))
}

#[cfg(test)]
mod tests {
    #[test]
    fn copy_refuses_an_option_that_would_do_nothing() {
        for (rest, wanted) in [
            ("TO STDOUT (FORMAT csv, QUOTE '|', FORCE_QUOTE *)", None),
            ("FROM STDIN (FORMAT binary, HEADER false, FREEZE, UPSERT)", None),
            ("TO STDOUT (UPSERT)", Some("0A000")),
            ("TO STDOUT (FORMAT text, QUOTE 'x')", Some("0A000")),
            ("TO STDOUT (FORMAT binary, HEADER)", Some("0A000")),
            ("TO STDOUT (FORMAT binary, NULL 'x')", Some("0A000")),
            ("FROM STDIN (FORMAT csv, FORCE_QUOTE *)", Some("0A000")),
            ("TO STDOUT (FORMAT csv, FORMAT text)", Some("42601")),
            ("TO STDOUT CSV BINARY", Some("42601")),
        ] {
            let refusal = crate::syntax::parse(&format!("COPY t {rest}")).err();
            assert_eq!(refusal.map(|refusal| refusal.code.sqlstate()), wanted, "{rest}");
        }
    }
}
