//! `BEGIN`, `COMMIT`, `ROLLBACK` and savepoints, in PostgreSQL's spellings.

use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use quire_model::settings::ISOLATION_LEVELS;
use quire_model::{Result, refuse};

use super::{expect, next_name, take};
use crate::errors::Refused;

pub(super) const VERBS: [&str; 8] = ["begin", "start", "commit", "end", "rollback", "abort", "savepoint", "release"];

#[derive(Debug, Clone)]
pub enum Control {
    Begin(Modes),
    /// `SET TRANSACTION`.
    Set(Modes),
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
}

/// `None` leaves a mode as it is.
#[derive(Debug, Clone, Copy, Default)]
pub struct Modes {
    pub is_serializable: Option<bool>,
    pub is_read_only: Option<bool>,
}

pub(super) fn control(verb: &str, parser: &mut Parser) -> Result<Control> {
    let savepoint = |parser: &mut Parser| {
        let _ = parser.peek_nth_token_ref(1).token != Token::EOF && take(parser, "SAVEPOINT");
        next_name(parser)
    };
    match verb {
        "savepoint" => return next_name(parser).map(Control::Savepoint),
        "release" => return savepoint(parser).map(Control::Release),
        "start" => expect(parser, "TRANSACTION")?,
        _ => drop(take(parser, "WORK") || take(parser, "TRANSACTION")),
    }
    Ok(match verb {
        "begin" | "start" => Control::Begin(modes(parser)?),
        "rollback" if take(parser, "TO") => Control::RollbackTo(savepoint(parser)?),
        _ if !take(parser, "AND NO CHAIN") && take(parser, "AND CHAIN") => {
            refuse!(NotSupported, "AND CHAIN is not supported; send BEGIN again")
        }
        "commit" | "end" => Control::Commit,
        _ => Control::Rollback,
    })
}

pub(super) fn modes(parser: &mut Parser) -> Result<Modes> {
    let (mut modes, mut follows_comma) = (Modes::default(), false);
    loop {
        if take(parser, "ISOLATION LEVEL") {
            let Some(level) = ISOLATION_LEVELS.iter().position(|level| take(parser, level)) else {
                return parser.expected(&ISOLATION_LEVELS.join(" or "), parser.peek_token()).refused();
            };
            modes.is_serializable = Some(level == 0);
        } else if let Some(mode) = ["READ ONLY", "READ WRITE"].iter().position(|mode| take(parser, mode)) {
            modes.is_read_only = Some(mode == 0);
        } else if !(take(parser, "DEFERRABLE") || take(parser, "NOT DEFERRABLE")) {
            return if follows_comma { parser.expected("a mode", parser.peek_token()).refused() } else { Ok(modes) };
        }
        follows_comma = parser.consume_token(&Token::Comma);
    }
}
