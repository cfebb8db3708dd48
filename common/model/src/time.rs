//! Instants, periods, and the injected clock.

use std::time::{SystemTime, UNIX_EPOCH};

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
