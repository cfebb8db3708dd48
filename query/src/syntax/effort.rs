//! Bounds the parser's work by the length of its input.
//!
//! Where `NOT`, `CASE` or a bracket in `FROM` does not start what it seems to, the parser reads all that follows again in
//! another way. So each level of nesting can double its work. It takes any error for a reason to try the next way, and only
//! unwinding stops it.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use quire_model::{Result, refuse};

const LEAST_TRIES: usize = 10_000;
const TRIES_A_TOKEN: usize = 8;

thread_local! {
    /// How many operands and queries the parsers of one statement have begun, and how many they may.
    static TRIES: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

struct Spent;

/// Every parser runs within this.
pub(super) fn bounded<T>(parse: impl FnOnce() -> Result<T>) -> Result<T> {
    let outer = TRIES.replace((0, 0));
    let parsed = catch_unwind(AssertUnwindSafe(parse));
    TRIES.set(outer);
    match parsed {
        Ok(parsed) => parsed,
        Err(cause) if cause.is::<Spent>() => {
            refuse!(
                TooComplex,
                "the statement takes too many tries to parse; is there a syntax error deep in its brackets?"
            )
        }
        Err(cause) => resume_unwind(cause),
    }
}

/// Comes before a parser is given so many tokens.
pub(super) fn allow_for(tokens: usize) {
    let (made, allowed) = TRIES.get();
    TRIES.set((made, allowed.max(LEAST_TRIES + TRIES_A_TOKEN * tokens)));
}

pub(super) fn count_try() {
    let (made, allowed) = TRIES.get();
    if made >= allowed {
        resume_unwind(Box::new(Spent));
    }
    TRIES.set((made + 1, allowed));
}

#[cfg(test)]
mod tests {
    use quire_model::Code;

    use crate::syntax::parse;

    #[test]
    fn a_fault_deep_in_any_kind_of_nesting_is_refused_and_the_same_nesting_without_it_parses() {
        let kinds = [
            ("NOT (", ")"),
            ("CASE (", ") WHEN 1 THEN 1 END"),
            ("CAST(", " AS int)"),
            ("ARRAY(SELECT ", ")"),
            ("ceil(", ")"),
            ("substring(", " FROM 1)"),
            ("position(", " IN 'a')"),
            ("extract(day FROM ", ")"),
            ("EXISTS (SELECT ", ")"),
            ("* FROM ((SELECT ", ")) t"),
        ];
        for (opening, closing) in kinds {
            let nested = |inner: &str| format!("SELECT {}{inner}{}", opening.repeat(50), closing.repeat(50));
            let thread = || std::thread::Builder::new().stack_size(64 << 20);
            let [sound, faulty] = [nested("1"), nested("1 1 1")]
                .map(|text| thread().spawn(move || parse(&text).map(drop)).unwrap().join().unwrap());
            assert_eq!(sound, Ok(()), "{opening}");
            assert!(matches!(faulty.unwrap_err().code, Code::Syntax | Code::TooComplex), "{opening}");
        }
    }
}
