//! Everything that is settled on tokens, before a tree exists: limits, parameters, and where statements end.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};
use quire_model::names::shown;
use quire_model::{Error, Result, error, limits, refuse};

use super::dialect::Quire;

/// A chain of operators becomes a tree as deep as it is long, and much of DataFusion recurses on that tree.
const MAX_CHAIN_TOKENS: usize = 4_096;
/// Queries, joins, set operations and pipes, each of which deepens the plan.
const MAX_STEPS: usize = 512;

pub(super) fn is_word(token: &Token, word: &str) -> bool {
    matches!(token, Token::Word(found) if found.quote_style.is_none() && found.value.eq_ignore_ascii_case(word))
}

/// The statement's tokens, with every parameter as `$n`, and the parameters' names.
pub(super) fn read(text: &str) -> Result<(Vec<TokenWithSpan>, Vec<String>)> {
    if text.len() > limits::STATEMENT_BYTES {
        refuse!(Limit, "a statement is at most {} MiB", limits::STATEMENT_BYTES >> 20);
    }
    let tokens = Tokenizer::new(&Quire, text).tokenize_with_location();
    let mut tokens = tokens.map_err(|cause| error!(Syntax, "syntax error: {cause}"))?;
    settle_numbers(&mut tokens)?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_) | Token::EOF));
    while tokens.pop_if(|last| last.token == Token::SemiColon).is_some() {}
    if tokens.iter().any(|token| token.token == Token::SemiColon) {
        refuse!(Syntax, "a request holds one statement; send these one by one");
    }
    check_depth(&tokens)?;
    let parameters = number_parameters(&mut tokens)?;
    let tokens = with_outputs(drops_as_selects(super::qualifiers::dropped(tokens)));
    Ok((super::times::lift(super::search::join(tokens)?)?, parameters))
}

/// Makes decimal numbers of `0x10`, `0o7` and `0b11`, and refuses other letters that touch a number, which the parser
/// would take for its name. The tokens must still have their whitespace. A word that joins its number becomes `EOF`.
fn settle_numbers(tokens: &mut [TokenWithSpan]) -> Result<()> {
    for place in 0..tokens.len() {
        let (start, end) = (tokens[place].span.start, tokens[place].span.end);
        let letters = match tokens.get(place + 1).map(|next| &next.token) {
            Some(Token::Word(word)) if word.quote_style.is_none() => word.value.as_str(),
            _ => "",
        };
        let written = match &tokens[place].token {
            Token::Number(digits, true) => format!("{digits}L{letters}"),
            Token::Number(digits, false) if !letters.is_empty() => format!("{digits}{letters}"),
            // Only its width tells `0x10` from the bytes `x'10'`.
            Token::HexStringLiteral(digits)
                if end == Location::new(start.line, start.column + 2 + digits.chars().count() as u64) =>
            {
                format!("0x{digits}{letters}")
            }
            _ => continue,
        };
        let Some(number) = prefixed_integer(&written) else {
            refuse!(Syntax, "syntax error: {} is not a number", shown(&written));
        };
        if !letters.is_empty() {
            (tokens[place].span.end, tokens[place + 1].token) = (tokens[place + 1].span.end, Token::EOF);
        }
        tokens[place].token = Token::Number(number.to_string(), false);
    }
    Ok(())
}

fn prefixed_integer(written: &str) -> Option<u128> {
    let (prefix, digits) = written.split_at_checked(2)?;
    let (_, radix) =
        [("0x", 16), ("0o", 8), ("0b", 2)].into_iter().find(|(known, _)| prefix.eq_ignore_ascii_case(known))?;
    let is_well_grouped = !digits.ends_with('_') && !digits.contains("__");
    u128::from_str_radix(&digits.replace('_', ""), radix).ok().filter(|_| is_well_grouped)
}

/// Gives each `EXISTS (SELECT FROM …)` an output, which PostgreSQL does not ask for and the parser does.
fn with_outputs(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    if !tokens.iter().any(|token| is_word(&token.token, "exists")) {
        return tokens;
    }
    let mut filled = Vec::<TokenWithSpan>::with_capacity(tokens.len());
    for token in tokens {
        let is_bare = matches!(filled.as_slice(), [.., exists, bracket, select]
            if bracket.token == Token::LParen && is_word(&exists.token, "exists") && is_word(&select.token, "select"));
        if is_bare && is_word(&token.token, "from") {
            filled.push(TokenWithSpan::new(Token::Number("1".into(), false), token.span));
        }
        filled.push(token);
    }
    filled
}

/// Makes `|> SELECT * EXCLUDE (a, b)` of `|> DROP a, b`, in which the parser would take any token for a comma.
fn drops_as_selects(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let is_pipe = |token: &TokenWithSpan| token.token == Token::VerticalBarRightAngleBracket;
    if !tokens.iter().any(is_pipe) {
        return tokens;
    }
    let (mut respelt, mut rest) = (Vec::<TokenWithSpan>::with_capacity(tokens.len()), tokens.into_iter().peekable());
    while let Some(token) = rest.next() {
        if !(respelt.last().is_some_and(is_pipe) && is_word(&token.token, "drop")) {
            respelt.push(token);
            continue;
        }
        let mut span = token.span;
        let opening = [Token::make_keyword("SELECT"), Token::Mul, Token::make_keyword("EXCLUDE"), Token::LParen];
        respelt.extend(opening.map(|token| TokenWithSpan::new(token, span)));
        while let Some(TokenWithSpan { token: Token::Word(word), span: place }) =
            rest.next_if(|next| matches!(next.token, Token::Word(_)))
        {
            span = place;
            // DataFusion does not fold these names.
            let name = super::name_of(&word.to_ident(span));
            respelt.push(TokenWithSpan::new(Token::make_word(&name, Some('"')), span));
            let Some(comma) = rest.next_if(|next| next.token == Token::Comma) else { break };
            respelt.push(comma);
        }
        respelt.push(TokenWithSpan::new(Token::RParen, span));
    }
    respelt
}

/// About how many bytes the text's tokens and trees take. Only a mark outside quotes can start another token.
pub fn memory_to_parse(text: &str) -> usize {
    let outside_quotes = text.split('\'').step_by(2).flat_map(str::bytes);
    4 * text.len()
        + 256 * outside_quotes.filter(|byte| byte.is_ascii_punctuation() || byte.is_ascii_whitespace()).count()
}

/// One level of brackets or `CASE`: the tokens since its last comma, and the longest chain inside those and before them.
#[derive(Default)]
struct Level {
    is_case: bool,
    chain: usize,
    inside: usize,
    longest: usize,
}

/// Whether a word after this token is a name, even if it is spelt as a keyword.
fn takes_name(token: &Token) -> bool {
    matches!(token, Token::Period | Token::DoubleColon) || is_word(token, "collate") || is_word(token, "over")
}

fn check_depth(tokens: &[TokenWithSpan]) -> Result<()> {
    let (mut outer, mut level, mut steps) = (Vec::<Level>::new(), Level::default(), 0);
    let mut follows_set_operator = false;
    for (place, token) in tokens.iter().enumerate() {
        let before = tokens[..place].last().map(|before| &before.token);
        let keyword = match &token.token {
            Token::Word(word) if !before.is_some_and(takes_name) => word.keyword,
            _ => Keyword::NoKeyword,
        };
        let closes = matches!(token.token, Token::RParen | Token::RBracket | Token::RBrace)
            || (level.is_case && keyword == Keyword::END);
        if matches!(token.token, Token::LParen | Token::LBracket | Token::LBrace) || keyword == Keyword::CASE {
            let inner = Level { is_case: keyword == Keyword::CASE, ..Level::default() };
            outer.push(std::mem::replace(&mut level, inner));
        } else if closes && let Some(around) = outer.pop() {
            let closed = std::mem::replace(&mut level, around);
            level.inside = level.inside.max(closed.longest);
            level.chain += 1;
        } else if token.token == Token::Comma || (level.is_case && keyword == Keyword::WHEN) {
            (level.chain, level.inside) = (0, 0);
        } else {
            level.chain += 1;
        }
        level.longest = level.longest.max(level.chain + level.inside);
        let is_step = match keyword {
            Keyword::SELECT | Keyword::VALUES | Keyword::JOIN | Keyword::TABLE => true,
            // A query can start with it.
            Keyword::FROM => follows_set_operator || before == Some(&Token::LParen),
            _ => false,
        };
        follows_set_operator = match keyword {
            Keyword::UNION | Keyword::INTERSECT | Keyword::EXCEPT | Keyword::MINUS => true,
            Keyword::ALL | Keyword::DISTINCT | Keyword::BY | Keyword::NAME => follows_set_operator,
            _ => false,
        };
        steps += usize::from(is_step || token.token == Token::VerticalBarRightAngleBracket);
        if outer.len() > limits::NESTING {
            refuse!(TooComplex, "the statement is nested more than {} levels deep", limits::NESTING);
        }
        if level.longest > MAX_CHAIN_TOKENS {
            refuse!(
                TooComplex,
                "an expression has more than {MAX_CHAIN_TOKENS} tokens without a comma; use IN (…) for a long list"
            );
        }
        if steps > MAX_STEPS {
            refuse!(TooComplex, "a statement has at most {MAX_STEPS} queries, joins and pipes");
        }
    }
    Ok(())
}

/// A better message for a statement that did not parse, if its tokens suggest one.
pub(super) fn likely_fault(tokens: &[TokenWithSpan]) -> Option<Error> {
    let has = |word| tokens.iter().any(|token| is_word(&token.token, word));
    has("APPROXIMATE").then(|| error!(Syntax, "syntax error: APPROXIMATE comes right after LIMIT and its number"))
}

fn number_parameters(tokens: &mut Vec<TokenWithSpan>) -> Result<Vec<String>> {
    let (mut names, mut style) = (Vec::new(), None);
    let mut places = std::collections::HashMap::new();
    for place in 0..tokens.len() {
        let Token::Placeholder(written) = tokens[place].token.clone() else { continue };
        let next = tokens.get(place + 1).map(|next| &next.token);
        // A value cannot follow a parameter, so this is JSON's "has the key".
        let is_value = |next: &Token| {
            matches!(next, Token::SingleQuotedString(_) | Token::Placeholder(_) | Token::LParen)
                || is_word(next, "current_user")
        };
        let is_keys = |after: &TokenWithSpan| match &after.token {
            Token::Placeholder(name) => name != "?",
            other => matches!(other, Token::SingleQuotedString(_)) || is_word(other, "array"),
        };
        if written == "?"
            && let Some(mark @ (Token::Pipe | Token::Ampersand)) = next
            && tokens[place].span.end == tokens[place + 1].span.start
            && tokens.get(place + 2).is_some_and(is_keys)
        {
            tokens[place].token = if *mark == Token::Pipe { Token::QuestionPipe } else { Token::QuestionAnd };
            (tokens[place].span.end, tokens[place + 1].token) = (tokens[place + 1].span.end, Token::EOF);
            continue;
        }
        if written == "?" && next.is_some_and(is_value) {
            tokens[place].token = Token::Question;
            continue;
        }
        let (this_style, number) = match written.strip_prefix('$') {
            None if written == "?" => ("?", names.len() + 1),
            Some(digits) if digits.starts_with(|c: char| c.is_ascii_digit()) => ("$1", digits.parse().unwrap_or(0)),
            Some(name) if !name.is_empty() => ("$name", *places.entry(name.to_owned()).or_insert(names.len() + 1)),
            _ => ("", 0),
        };
        if number == 0 {
            refuse!(Syntax, "{written} is not a parameter; write $1, ? or $name");
        }
        if number > limits::PARAMETERS {
            refuse!(Limit, "a statement has at most {} parameters", limits::PARAMETERS);
        }
        if let Some(other) = style.replace(this_style).filter(|other| *other != this_style) {
            refuse!(Syntax, "a statement cannot mix the parameter styles {other} and {this_style}");
        }
        let name = |number| if this_style == "$name" { written[1..].to_owned() } else { format!("${number}") };
        names.extend((names.len() + 1..=number).map(name));
        tokens[place].token = Token::Placeholder(format!("${number}"));
    }
    // The second halves of `?|` and `?&`.
    tokens.retain(|token| token.token != Token::EOF);
    Ok(names)
}

/// A text cut at its semicolons.
#[derive(Debug, PartialEq, Eq)]
pub struct Script<'a> {
    pub complete: Vec<&'a str>,
    /// What follows the last semicolon, if it is more than space and comments.
    pub rest: Option<&'a str>,
}

/// Turns the places of tokens, which are lines and columns of characters, into bytes. They must be asked for in order.
pub(super) fn offsets(text: &str) -> impl FnMut(Location) -> usize {
    let (mut chars, mut here) = (text.chars(), Location::new(1, 1));
    move |wanted| {
        while here < wanted
            && let Some(c) = chars.next()
        {
            here = if c == '\n' { Location::new(here.line + 1, 1) } else { Location::new(here.line, here.column + 1) };
        }
        text.len() - chars.as_str().len()
    }
}

pub fn split(text: &str) -> Script<'_> {
    let mut tokens = Vec::new();
    let is_whole = Tokenizer::new(&Quire, text).tokenize_with_location_into_buf(&mut tokens).is_ok();
    let mut offset = offsets(text);
    let (mut complete, mut start, mut after_last) = (Vec::new(), None, 0);
    for token in tokens.iter().filter(|token| !matches!(token.token, Token::Whitespace(_))) {
        if token.token == Token::SemiColon {
            after_last = offset(token.span.end);
            complete.extend(start.take().map(|start| &text[start..after_last - 1]));
        } else if start.is_none() {
            start = Some(offset(token.span.start));
        }
    }
    Script { complete, rest: start.or((!is_whole).then_some(after_last)).map(|start| &text[start..]) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_is_cut_only_at_semicolons_that_end_a_statement() {
        let script = split("-- a; b\nSELECT 'é;\n'; ;SELECT /* ; */ \"x;\";\n-- end");
        assert_eq!(script, Script { complete: vec!["SELECT 'é;\n'", "SELECT /* ; */ \"x;\""], rest: None });
        assert_eq!(split("SELECT 1; 'open;"), Script { complete: vec!["SELECT 1"], rest: Some(" 'open;") });
    }

    #[test]
    fn no_name_or_spelling_gets_past_the_limits() {
        let state = |text: String| crate::syntax::parse(&text).err().map(|refusal| refusal.code.sqlstate());
        let many = |part: &str| part.repeat(MAX_CHAIN_TOKENS);
        assert_eq!(state(format!("SELECT CASE {} END", many("WHEN t.when THEN t.end "))), None);
        assert_eq!(state(format!("SELECT CASE WHEN {} 1 THEN 1 END", many("t.when + "))), Some("54001"));
        assert_eq!(state(format!("SELECT CASE WHEN {} 1 THEN 1 END", many("when + "))), Some("42601"));
        assert_eq!(state(format!("SELECT {} 1", many("f(end, 1) + "))), Some("54001"));
        assert_eq!(state(format!("WITH {} b AS (FROM t) FROM b", many("a AS (FROM t), "))), Some("54001"));
        assert_eq!(state(format!("{} FROM t", many("FROM t, u UNION ALL "))), Some("54001"));
    }

    #[test]
    fn parameters_are_numbered_in_order_of_first_appearance() {
        let names = |text| read(text).map(|(_, names)| names.join(" ")).map_err(|refusal| refusal.code.sqlstate());
        assert_eq!(names("SELECT $b, $a, $b, '$c'").unwrap(), "b a");
        assert_eq!(names("SELECT ?, doc ? 'key', doc ? ?").unwrap(), "$1 $2");
        assert_eq!(names("SELECT $2").unwrap(), "$1 $2");
        assert_eq!(names("SELECT $1, ?"), Err("42601"));
        assert_eq!(names("SELECT $99999999"), Err("54000"));
    }
}
