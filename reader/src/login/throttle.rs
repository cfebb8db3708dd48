//! Slows repeated failures. They count by name and address, so that a stranger elsewhere cannot lock a user out.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use parking_lot::Mutex;
use quire_model::{Result, refuse};
use tokio::time::Instant;

const FREE_FAILURES: u32 = 3;
const FIRST_GAP: Duration = Duration::from_millis(50);
const LONGEST_GAP: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(20);
const REMEMBERED_FOR: Duration = Duration::from_secs(900);
const MAX_REMEMBERED: usize = 10_000;

/// Tokens have no name.
pub(super) type Guesser = (Option<String>, IpAddr);

#[derive(Default)]
pub(super) struct Throttle(Mutex<HashMap<Guesser, Failures>>);

struct Failures {
    count: u32,
    /// The last turn that was given out, or the last failure if that is later.
    last: Instant,
}

impl Throttle {
    /// When the next try may be made, if not at once. Tries that come together get one turn each.
    pub fn turn(&self, guesser: &Guesser) -> Result<Option<Instant>> {
        let mut all = self.0.lock();
        let counts =
            |failures: &&mut Failures| failures.count >= FREE_FAILURES && failures.last.elapsed() < REMEMBERED_FOR;
        let Some(failures) = all.get_mut(guesser).filter(counts) else {
            return Ok(None);
        };
        let gap = FIRST_GAP.saturating_mul(2u32.saturating_pow(failures.count - FREE_FAILURES)).min(LONGEST_GAP);
        let turn = (failures.last + gap).max(Instant::now());
        if turn > Instant::now() + LONGEST_WAIT {
            refuse!(QueueFull, "too many logins have failed, and others are waiting; try again in a minute");
        }
        failures.last = turn;
        Ok(Some(turn))
    }

    pub fn failed(&self, guesser: Guesser) {
        let (mut all, now) = (self.0.lock(), Instant::now());
        if all.len() >= MAX_REMEMBERED {
            // A flood of new names pushes out only those with the fewest failures.
            let mut ranked: Vec<_> =
                all.drain().filter(|(_, failures)| failures.last.elapsed() < REMEMBERED_FOR).collect();
            ranked.sort_unstable_by_key(|(_, failures)| std::cmp::Reverse((failures.count, failures.last)));
            all.extend(ranked.into_iter().take(MAX_REMEMBERED / 2));
        }
        let failures = all.entry(guesser).or_insert(Failures { count: 0, last: now });
        let earlier = if failures.last.elapsed() < REMEMBERED_FOR { failures.count } else { 0 };
        *failures = Failures { count: earlier.saturating_add(1), last: failures.last.max(now) };
    }

    pub fn succeeded(&self, guesser: &Guesser) {
        self.0.lock().remove(guesser);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guesser(name: &str, last_byte: u8) -> Guesser {
        (Some(name.into()), IpAddr::from([192, 0, 2, last_byte]))
    }

    #[test]
    fn tries_after_three_failures_take_turns_until_one_succeeds() {
        let (throttle, ada) = (Throttle::default(), guesser("ada", 1));
        for _ in 0..3 {
            assert_eq!(throttle.turn(&ada).unwrap(), None);
            throttle.failed(ada.clone());
        }
        let turn = || throttle.turn(&ada).map(Option::unwrap);
        let first = turn().unwrap();
        assert!(turn().unwrap() - first >= FIRST_GAP);
        (0..40).for_each(|_| throttle.failed(ada.clone()));
        let first = turn().unwrap();
        assert!(turn().unwrap() - first >= LONGEST_GAP);
        assert!((0..1000).any(|_| turn().is_err()));
        assert_eq!(throttle.turn(&guesser("ada", 2)).unwrap(), None);
        assert_eq!(throttle.turn(&guesser("bob", 1)).unwrap(), None);
        throttle.succeeded(&ada);
        assert_eq!(throttle.turn(&ada).unwrap(), None);
    }

    #[test]
    fn a_flood_of_names_is_bounded_and_does_not_clear_a_guesser() {
        let (throttle, ada) = (Throttle::default(), guesser("ada", 1));
        (0..3).for_each(|_| throttle.failed(ada.clone()));
        (0..3 * MAX_REMEMBERED).for_each(|name| throttle.failed(guesser(&name.to_string(), 1)));
        assert!(throttle.0.lock().len() <= MAX_REMEMBERED);
        assert!(throttle.turn(&ada).unwrap().is_some());
    }
}
