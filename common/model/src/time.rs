//! Instants, periods, and the injected clock.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::CommitId;

/// Microseconds since 1970, UTC.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// Before every time that can be stored.
    pub const EVER: Self = Self(i64::MIN);
    /// After every time that can be stored; the end of a period that has none.
    pub const NEVER: Self = Self(i64::MAX);

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// Reads a stored end, where absent means none.
    pub fn end(stored: Option<i64>) -> Self {
        stored.map_or(Self::NEVER, Self)
    }

    /// The inverse of [`Timestamp::end`].
    pub fn stored_end(self) -> Option<i64> {
        (self != Self::NEVER).then_some(self.0)
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match chrono::DateTime::from_timestamp_micros(self.0) {
            Some(time) => write!(f, "{}Z", time.naive_utc()),
            None => f.write_str("no end"),
        }
    }
}

/// A point of system time, as a user names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Moment {
    Time(Timestamp),
    Commit(CommitId),
}

/// What a read looks at, on both axes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    pub system: Period,
    /// `None` follows system time: what was believed to hold at the very time that it was believed.
    pub valid: Option<Period>,
}

impl Window {
    pub const ALL: Self = Self { system: Period::ALL, valid: Some(Period::ALL) };

    /// What is believed of a period after every commit that a snapshot holds.
    pub fn latest(valid: Period) -> Self {
        Self { system: Period::since(Timestamp::NEVER.previous()), valid: Some(valid) }
    }

    /// All the valid time that it can show.
    pub fn valid_span(self) -> Period {
        self.valid.unwrap_or(self.system)
    }

    /// Whether it shows what was believed during `system` to hold during `valid`.
    pub fn shows(self, system: Period, valid: Period) -> bool {
        let believed = self.system.intersection(system);
        !believed.is_empty() && self.valid.unwrap_or(believed).overlaps(valid)
    }

    /// Whether it is one point on both axes, where each key has at most one row.
    pub fn is_point(self) -> bool {
        self.system.is_instant() && self.valid_span().is_instant()
    }
}

/// From inclusive, to exclusive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Period {
    pub from: Timestamp,
    pub to: Timestamp,
}

impl Period {
    pub const ALL: Self = Self { from: Timestamp::EVER, to: Timestamp::NEVER };

    pub fn at(instant: Timestamp) -> Self {
        Self { from: instant, to: instant.next() }
    }

    pub fn since(from: Timestamp) -> Self {
        Self { from, to: Timestamp::NEVER }
    }

    pub fn is_instant(self) -> bool {
        self == Self::at(self.from)
    }

    pub fn is_empty(self) -> bool {
        self.from >= self.to
    }

    pub fn intersection(self, other: Self) -> Self {
        Self { from: self.from.max(other.from), to: self.to.min(other.to) }
    }

    pub fn overlaps(self, other: Self) -> bool {
        !self.intersection(other).is_empty()
    }

    pub fn covers(self, other: Self) -> bool {
        self.from <= other.from && other.to <= self.to
    }

    /// What is left before and after `cut`.
    pub fn without(self, cut: Self) -> impl Iterator<Item = Self> {
        let before = Self { from: self.from, to: self.to.min(cut.from) };
        let after = Self { from: self.from.max(cut.to), to: self.to };
        [before, after].into_iter().filter(|piece| !piece.is_empty())
    }
}

/// The source of wall-clock time. It may jump either way.
pub trait Clock: Send + Sync + 'static {
    fn now(&self) -> Timestamp;
}

pub struct SystemClock;

impl Clock for SystemClock {
    #[expect(clippy::disallowed_methods, reason = "this is the one place that reads the system's clock")]
    fn now(&self) -> Timestamp {
        Timestamp(SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64))
    }
}
