//! Random writes, flushes and restarts, compared with a plain model.

use std::collections::BTreeMap;

use quire_writer::Limits;
use rand::prelude::*;

use crate::machine::Machine;
use crate::node::{Client, Running, run, seed, tiny_limits, usual_limits};

const KEYS: i64 = 40;
const MICROS_PER_DAY: i64 = 86_400_000_000;

/// A value for each key and each of these days, of which the first is today.
type Grid = BTreeMap<(i64, i64), i64>;
const DAYS: i64 = 6;

struct Row {
    key: i64,
    value: i64,
    days: std::ops::Range<i64>,
}

impl Row {
    fn random(random: &mut StdRng, is_dated: bool) -> Self {
        let first = if is_dated { random.random_range(0..DAYS) } else { 0 };
        let days = first..if is_dated { random.random_range(first + 1..=DAYS) } else { DAYS };
        Self { key: random.random_range(0..KEYS), value: random.random_range(0..100), days }
    }

    fn cells(&self) -> impl Iterator<Item = (i64, i64)> {
        self.days.clone().map(|day| (self.key, day))
    }

    /// The simulated clock starts on the morning of 15 January 2027.
    fn values(&self) -> String {
        let time = |day| if day == 0 || day == DAYS { "NULL".into() } else { format!("'2027-01-{}'", 15 + day) };
        format!("({}, {}, {}, {})", self.key, self.value, time(self.days.start), time(self.days.end))
    }
}

/// A random write, and the grid after it; `None` if it must be refused.
fn write(random: &mut StdRng, grid: &Grid, is_dated: bool) -> (String, Option<Grid>) {
    let count = *[1, 1, 2, 3, 12].choose(random).unwrap();
    let rows: Vec<_> = (0..count).map(|_| Row::random(random, is_dated)).collect();
    let into = format!(
        "INTO t (k, v, _valid_from, _valid_to) VALUES {}",
        rows.iter().map(Row::values).collect::<Vec<_>>().join(", ")
    );
    let (mut after, Row { key, value, .. }) = (grid.clone(), Row::random(random, false));
    let add = |grid: &mut Grid, row: &Row| grid.extend(row.cells().map(|cell| (cell, row.value)));
    let is_free = |grid: &Grid, row: &Row| row.cells().all(|cell| !grid.contains_key(&cell));
    match random.random_range(0..8) {
        0 => {
            let fits = rows.iter().all(|row| (is_free(&after, row), add(&mut after, row)).0);
            (format!("INSERT {into}"), fits.then_some(after))
        }
        1 => {
            rows.iter().for_each(|row| add(&mut after, row));
            (format!("UPSERT {into}"), Some(after))
        }
        2 => {
            rows.iter().for_each(|row| {
                if is_free(&after, row) {
                    add(&mut after, row)
                }
            });
            (format!("INSERT {into} ON CONFLICT DO NOTHING"), Some(after))
        }
        3 => {
            let row = Row { key, value, days: 0..DAYS };
            if is_free(grid, &row) {
                add(&mut after, &row)
            } else {
                after.range_mut((key, 0)..(key, DAYS)).for_each(|(_, held)| *held += value)
            }
            (
                format!(
                    "INSERT INTO t (k, v) VALUES ({key}, {value}) ON CONFLICT (k) DO UPDATE SET v = t.v + excluded.v"
                ),
                Some(after),
            )
        }
        4 => {
            after.values_mut().filter(|held| **held < value).for_each(|held| *held += 7);
            (format!("UPDATE t SET v = v + 7 WHERE v < {value}"), Some(after))
        }
        5 => {
            let moved: Vec<_> = after.extract_if(.., |(held, _), _| *held >= key).collect();
            let fits = moved.into_iter().all(|((held, day), value)| after.insert((held - 1, day), value).is_none());
            (format!("UPDATE t SET k = k - 1 WHERE k >= {key}"), fits.then_some(after))
        }
        6 => {
            after.retain(|(held, _), _| ![key, key + 1].contains(held));
            (format!("DELETE FROM t WHERE k IN ({key}, {})", key + 1), Some(after))
        }
        _ => {
            after.retain(|_, held| *held % 4 != value % 4);
            (format!("DELETE FROM t WHERE v % 4 = {}", value % 4), Some(after))
        }
    }
}

async fn compare(db: &Client, grid: &Grid, day: i64, key: i64, step: &str) {
    let today: Vec<_> = grid
        .iter()
        .filter(|((_, held), _)| *held == day)
        .map(|((key, _), value)| (*key, format!("{key} {value}")))
        .collect();
    let rows = |keep: &dyn Fn(i64) -> bool| {
        today.iter().filter(|(key, _)| keep(*key)).map(|(_, row)| row.clone()).collect::<Vec<_>>()
    };
    let expected =
        [rows(&|_| true), rows(&|held| held == key), rows(&|held| held > key), vec![today.len().to_string()]];
    let queries = [
        "k, v FROM t ORDER BY k".into(),
        format!("k, v FROM t WHERE k = {key}"),
        format!("k, v FROM t WHERE k > {key} ORDER BY k"),
        "count(*) FROM t".into(),
    ];
    for (query, expected) in queries.iter().zip(expected) {
        assert_eq!(db.run(&format!("SELECT {query}")).await, expected, "SELECT {query} on day {day}, after {step}");
    }
}

fn follow_the_model(limits: Limits, is_dated: bool, rounds: u64, steps: usize) {
    let seed = seed();
    run(async move {
        for round in 0..rounds {
            let (machine, mut random, mut grid) =
                (Machine::new(), StdRng::seed_from_u64(seed * 1000 + round), Grid::new());
            let mut node = Running::start(&machine, limits).await.unwrap();
            node.connect().run("DEFINE TABLE t (k int PRIMARY KEY, v int)").await;
            for step in 0..steps {
                let (statement, expected) = write(&mut random, &grid, is_dated);
                let outcome =
                    node.connect().attempt(&statement).await.map(drop).map_err(|refusal| refusal.code.sqlstate());
                assert_eq!(outcome, expected.as_ref().map(drop).ok_or("23505"), "{statement}");
                grid = expected.unwrap_or(grid);
                match random.random_range(0..40) {
                    0..=2 => drop(node.connect().run("FLUSH").await),
                    3 => drop(node.connect().run(&format!("DEFINE FIELD added{step} ON t TYPE int DEFAULT 1")).await),
                    4 => node = node.crash().await,
                    _ => {}
                }
                compare(&node.connect(), &grid, 0, random.random_range(0..KEYS), &statement).await;
            }
            for day in 1..DAYS {
                machine.state.lock().clock += MICROS_PER_DAY;
                compare(&node.connect(), &grid, day, random.random_range(0..KEYS), "every write").await;
            }
            node.cut_power().await;
        }
    });
}

#[test]
fn small_writes_match_the_model() {
    follow_the_model(usual_limits(), false, 1, 400);
}

#[test]
fn staged_writes_match_the_model() {
    follow_the_model(tiny_limits(), false, 2, 100);
}

#[test]
fn writes_with_valid_periods_match_the_model_on_every_day() {
    follow_the_model(usual_limits(), true, 3, 60);
    follow_the_model(tiny_limits(), true, 3, 40);
}
