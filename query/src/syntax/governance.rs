//! The statements of access control: users, roles, grants, purposes, policies and masks.

use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use quire_model::access::{TABLE_RIGHTS, word};
use quire_model::principals::PUBLIC;
use quire_model::settings::{CLASSIFICATIONS, level};
use quire_model::{Result, password, refuse};
use quire_proto::{Right, Verifier};

use super::definitions::on_table;
use super::tokens::is_word;
use super::{
    IfExists, bracketed, expect, list, next_name, next_table, next_text, stored_expression, take, text_of,
    text_to_store,
};
use crate::errors::Refused;

#[derive(Debug, Clone)]
pub enum Governing {
    Principal {
        name: String,
        is_role: bool,
        clauses: Vec<Clause>,
        making: Making,
    },
    DropPrincipal {
        name: String,
        is_role: bool,
        if_exists: bool,
    },
    /// Each right with the name of what it is on.
    Grant {
        rights: Vec<(Right, String)>,
        grantees: Vec<String>,
        revokes: bool,
    },
    Purpose {
        name: String,
        if_not_exists: bool,
    },
    DropPurpose {
        name: String,
        if_exists: bool,
    },
    Rule(NewRule),
    DropRule {
        table: String,
        name: String,
        is_mask: bool,
        if_exists: bool,
    },
    EnforcePolicies {
        table: String,
        is_on: bool,
        if_exists: bool,
    },
    RequirePurpose {
        table: String,
        is_on: bool,
        if_exists: bool,
    },
}

#[derive(Debug, Clone, Copy)]
pub enum Making {
    Define { if_not_exists: bool },
    Alter { if_exists: bool },
}

#[derive(Debug, Clone)]
pub enum Clause {
    Password(Option<Password>),
    Roles(Vec<String>),
    Tenant(Option<String>),
    Clearance(u32),
    Attributes(Vec<(String, Vec<String>)>),
    Disabled(bool),
}

#[derive(Clone)]
pub struct Password(String);

impl Password {
    /// PostgreSQL would take a hash for the hash of the password. Here it would itself become the password.
    fn new(text: String) -> Result<Self> {
        let is_md5 = |digits: &str| digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        if text.starts_with("SCRAM-SHA-256$") || text.strip_prefix("md5").is_some_and(is_md5) {
            refuse!(NotSupported, "a password cannot be given as a hash, as psql's \\password does; give it as it is");
        }
        Ok(Self(text))
    }

    pub fn verifier(&self) -> Verifier {
        password::verifier(&self.0)
    }
}

impl std::fmt::Debug for Password {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("***")
    }
}

#[derive(Debug, Clone)]
pub struct NewRule {
    pub table: String,
    pub name: String,
    pub kind: RuleKind,
    pub text: String,
    /// Whom a policy applies to, or a mask does not.
    pub roles: Vec<String>,
    pub if_exists: IfExists,
}

#[derive(Debug, Clone)]
pub enum RuleKind {
    Policy { command: Option<Right>, is_restrictive: bool },
    Mask { field: String },
}

pub(super) const KINDS: [&str; 5] = ["user", "role", "purpose", "policy", "mask"];

fn text_or_null(parser: &mut Parser, what: &str) -> Result<Option<String>> {
    match (!take(parser, "NULL")).then(|| next_text(parser)).transpose()? {
        Some(text) if text.is_empty() => refuse!(BadParameter, "a {what} cannot be empty; NULL takes it away"),
        text => Ok(text),
    }
}

/// Takes `PURPOSE 'name'` from the start of a statement.
pub(super) fn take_purpose(tokens: &mut Vec<TokenWithSpan>) -> Result<Option<String>> {
    if !tokens.first().is_some_and(|first| is_word(&first.token, "purpose")) {
        return Ok(None);
    }
    let name = tokens.get(1).and_then(|name| text_of(&name.token)).filter(|_| tokens.len() > 2);
    let Some(name) = name else { refuse!(Syntax, "syntax error: write PURPOSE 'name', and then the statement") };
    tokens.drain(..2);
    Ok(Some(name))
}

pub(super) fn define(parser: &mut Parser, kind: &str, if_exists: IfExists) -> Result<Governing> {
    let (name, if_not_exists) = (next_name(parser)?, if_exists == IfExists::Skip);
    match kind {
        "purpose" => Ok(Governing::Purpose { name, if_not_exists }),
        "user" | "role" => principal(parser, name, kind == "role", Making::Define { if_not_exists }),
        _ => rule(parser, name, kind == "mask", if_exists).map(Governing::Rule),
    }
}

pub(super) fn drop(parser: &mut Parser, kind: &str, if_exists: bool) -> Result<Governing> {
    let name = next_name(parser)?;
    Ok(match kind {
        "purpose" => Governing::DropPurpose { name, if_exists },
        "user" | "role" => Governing::DropPrincipal { name, is_role: kind == "role", if_exists },
        _ => {
            expect(parser, "ON")?;
            Governing::DropRule { table: on_table(parser)?, name, is_mask: kind == "mask", if_exists }
        }
    })
}

/// What follows `ALTER TABLE name`, if it is about access.
pub(super) fn switch(parser: &mut Parser, table: &str, if_exists: bool) -> Option<Governing> {
    let spellings = [
        "REQUIRE PURPOSE",
        "NO REQUIRE PURPOSE",
        "ENABLE POLICIES",
        "DISABLE POLICIES",
        "ENABLE ROW LEVEL SECURITY",
        "DISABLE ROW LEVEL SECURITY",
    ];
    let (place, table) = (spellings.into_iter().position(|words| take(parser, words))?, table.to_owned());
    let is_on = place % 2 == 0;
    Some(if place < 2 {
        Governing::RequirePurpose { table, is_on, if_exists }
    } else {
        Governing::EnforcePolicies { table, is_on, if_exists }
    })
}

pub(super) fn principal(parser: &mut Parser, name: String, is_role: bool, making: Making) -> Result<Governing> {
    let mut clauses = Vec::new();
    take(parser, "WITH");
    while let Some(clause) = clause(parser)? {
        if is_role && !matches!(clause, Clause::Roles(_)) {
            refuse!(BadDefinition, "a role takes only ROLES; it is a user that logs in");
        }
        if clauses.iter().any(|earlier| std::mem::discriminant(earlier) == std::mem::discriminant(&clause)) {
            refuse!(BadDefinition, "a clause is given twice");
        }
        clauses.push(clause);
    }
    if clauses.is_empty() && matches!(making, Making::Alter { .. }) {
        return parser.expected("a clause", parser.peek_token()).refused();
    }
    Ok(Governing::Principal { name, is_role, clauses, making })
}

fn clause(parser: &mut Parser) -> Result<Option<Clause>> {
    let words = ["PASSWORD", "ROLES", "TENANT", "CLEARANCE", "ATTRIBUTES", "DISABLE", "ENABLE"];
    Ok(Some(match words.into_iter().find(|word| take(parser, word)) {
        None => return Ok(None),
        Some("PASSWORD") => Clause::Password(text_or_null(parser, "password")?.map(Password::new).transpose()?),
        Some("ROLES") => Clause::Roles(list(parser, next_name)?),
        Some("TENANT") => Clause::Tenant(text_or_null(parser, "tenant")?),
        Some("CLEARANCE") => match level(&next_name(parser)?.to_lowercase()) {
            level if level < CLASSIFICATIONS.len() => Clause::Clearance(level as u32),
            _ => refuse!(BadParameter, "a clearance is one of {}", CLASSIFICATIONS.join(", ")),
        },
        Some("ATTRIBUTES") if parser.peek_token_ref().token == Token::LParen => {
            Clause::Attributes(bracketed(parser, attribute)?)
        }
        Some("ATTRIBUTES") => return parser.expected("(", parser.peek_token()).refused(),
        Some(word) => Clause::Disabled(word == "DISABLE"),
    }))
}

fn attribute(parser: &mut Parser) -> Result<(String, Vec<String>)> {
    let value = |parser: &mut Parser| {
        let (sign, token) = (if parser.consume_token(&Token::Minus) { "-" } else { "" }, parser.next_token());
        match &token.token {
            Token::Number(digits, _) => Ok(format!("{sign}{digits}")),
            _ if !sign.is_empty() => parser.expected("a number", token.clone()).refused(),
            truth if is_word(truth, "true") || is_word(truth, "false") => Ok(truth.to_string().to_lowercase()),
            other => text_of(other).map_or_else(|| parser.expected("a value", token.clone()).refused(), Ok),
        }
    };
    let name = next_name(parser)?;
    parser.expect_token(&Token::Eq).refused()?;
    take(parser, "ARRAY");
    if !parser.consume_token(&Token::LBracket) {
        return Ok((name, Vec::from_iter((!take(parser, "NULL")).then(|| value(parser)).transpose()?)));
    }
    let values = if parser.peek_token_ref().token == Token::RBracket { Vec::new() } else { list(parser, value)? };
    parser.expect_token(&Token::RBracket).refused()?;
    Ok((name, values))
}

fn rule(parser: &mut Parser, name: String, is_mask: bool, if_exists: IfExists) -> Result<NewRule> {
    let table = expect(parser, "ON").and_then(|()| on_table(parser))?;
    let (kind, mut roles) = if is_mask {
        (RuleKind::Mask { field: expect(parser, "FIELD").and_then(|()| next_name(parser))? }, Vec::new())
    } else {
        let is_restrictive = !take(parser, "AS PERMISSIVE") && take(parser, "AS RESTRICTIVE");
        let command = match take(parser, "FOR") && !take(parser, "ALL") {
            false => None,
            true => match table_right(parser).filter(|right| *right != Right::History) {
                None => refuse!(Syntax, "syntax error: a policy is FOR SELECT, INSERT, UPDATE, DELETE or ALL"),
                command => command,
            },
        };
        let roles = if take(parser, "TO") { list(parser, next_name)? } else { vec![PUBLIC.into()] };
        (RuleKind::Policy { command, is_restrictive }, roles)
    };
    if !take(parser, "WITH CHECK") {
        expect(parser, "USING")?;
        parser.expect_token(&Token::LParen).refused()?;
        let text = text_to_store(parser.parse_expr().refused()?, stored_expression)?;
        parser.expect_token(&Token::RParen).refused()?;
        if is_mask && take(parser, "EXCEPT") {
            roles = list(parser, next_name)?;
        }
        if !take(parser, "WITH CHECK") {
            return Ok(NewRule { table, name, kind, text, roles, if_exists });
        }
    }
    refuse!(NotSupported, "there is no WITH CHECK: USING also judges the rows that are written")
}

fn table_right(parser: &mut Parser) -> Option<Right> {
    TABLE_RIGHTS.into_iter().find(|right| take(parser, word(*right)))
}

pub(super) fn grant(parser: &mut Parser, revokes: bool) -> Result<Governing> {
    let named = [Right::Role, Right::Tenant, Right::Purpose, Right::Branch, Right::Impersonate];
    let each = |right, names: Vec<String>| names.into_iter().map(move |name| (right, name));
    let rights = if take(parser, "ADMIN ON") {
        expect(parser, "DATABASE")?;
        each(Right::Admin, list(parser, next_name)?).collect()
    } else if let Some(right) = named.into_iter().find(|right| take(parser, word(*right))) {
        each(right, list(parser, if right == Right::Tenant { next_text } else { next_name })?).collect()
    } else {
        let rights = list(parser, |parser| match table_right(parser) {
            Some(right) => Ok(vec![right]),
            None if take(parser, "ALL PRIVILEGES") || take(parser, "ALL") => Ok(TABLE_RIGHTS.into()),
            None => {
                let wanted = "SELECT, HISTORY, INSERT, UPDATE, DELETE, ALL, ADMIN ON, ROLE, TENANT, PURPOSE, BRANCH or IMPERSONATE";
                parser.expected(wanted, parser.peek_token()).refused()
            }
        })?;
        if parser.peek_token_ref().token == Token::LParen {
            refuse!(NotSupported, "a grant is on a whole table; hide a field with a mask");
        }
        expect(parser, "ON")?;
        take(parser, "TABLE");
        let tables = list(parser, next_table)?;
        // Each is copied for every table, so a right that is repeated counts once.
        let (mut rights, mut seen): (Vec<Right>, _) = (rights.concat(), std::collections::HashSet::new());
        rights.retain(|right| seen.insert(*right));
        rights.into_iter().flat_map(|right| each(right, tables.clone())).collect()
    };
    expect(parser, if revokes { "FROM" } else { "TO" })?;
    Ok(Governing::Grant { rights, grantees: list(parser, next_name)?, revokes })
}
