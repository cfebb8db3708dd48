//! Drops what PostgreSQL's tools write to be sure of getting the built-in function, type, operator or collation.

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::tokens::is_word;

pub(super) fn dropped(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    if !tokens.iter().any(|token| is_word(&token.token, "pg_catalog") || is_word(&token.token, "collate")) {
        return tokens;
    }
    let (mut kept, mut place) = (Vec::with_capacity(tokens.len()), 0);
    while place < tokens.len() {
        let ahead = |steps: usize| tokens.get(place + steps).map_or(&Token::EOF, |token| &token.token);
        let is_qualifier = |steps: usize| is_word(ahead(steps), "pg_catalog") && *ahead(steps + 1) == Token::Period;
        let is_table =
            matches!(ahead(2), Token::Word(name) if name.value.starts_with("pg_")) && *ahead(3) != Token::LParen;
        let collation = if is_qualifier(1) { 3 } else { 1 };
        // All of these sort by code point.
        let is_plain = |name: &str| ["default", "C", "POSIX", "ucs_basic", "pg_c_utf8"].contains(&name);
        place += match ahead(collation) {
            Token::Word(name) if is_word(ahead(0), "collate") && is_plain(&name.value) => collation + 1,
            _ if is_word(ahead(0), "operator") && is_qualifier(2) && *ahead(5) == Token::RParen => {
                kept.push(tokens[place + 4].clone());
                6
            }
            _ if is_qualifier(0) && !is_table => 2,
            _ => {
                kept.push(tokens[place].clone());
                1
            }
        };
    }
    kept
}
